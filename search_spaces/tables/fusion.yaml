# Tables A and B, and Figure B, of QNet's supplement.

extends: common.yaml
data: caltech101
parameters:
  method: qnet
  fusion: [concat, mlp, adapter, cross_attention, quaternion_separate, quaternion]
