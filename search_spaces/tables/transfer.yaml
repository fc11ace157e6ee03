# Training for the cross-data-set and domain-shift tables: all of ImageNet's classes, on MaPLe's schedule for them.

extends: common.yaml
data: imagenet
base_classes: all
parameters:
  method: [maple, qnet]
  depth: 3
  lr: 0.0026
  epochs: 2
