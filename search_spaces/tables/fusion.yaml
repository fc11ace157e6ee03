# Tables A and B, and Figure B, of QNet's supplement.

extends: common.yaml
data: caltech101
parameters:
  method: qnet
  fusion: [concat, mlp, adapter, cross_attention, quaternion_separate, quaternion]

published: # Base, New and H
  fusion=concat: {caltech101: [98.00, 94.03, 95.97]}
  fusion=mlp: {caltech101: [97.90, 94.17, 96.00]}
  fusion=adapter: {caltech101: [97.95, 94.43, 96.16]}
  fusion=quaternion_separate: {caltech101: [98.30, 95.90, 97.09]}
  fusion=quaternion: {caltech101: [98.40, 95.90, 97.13]}
