# The configuration of trial 1.
# Train it with: pretune train --config config.yaml
# That gives the same configuration and the same draw of shots, but not the exported prompt itself:
# the search trained it with the seed 624792847, and train uses `seed` for training too.
data: /tmp/v1/images
backbone: local-dir:/tmp/v1/siglip
base_classes: half
skip_broken: false
shots: 16
val_shots: 16
test_shots: all
seed: 1
views: 2
resize: backbone
frames: 8
plugins:
- plugins/my_encoder.py
parameters:
  method: pre
  context_length: 4
  init: a photo of a
  class_position: end
  encoder: my_gru
  shared: true
  residual: true
  fusion: none
  depth: 1
  vision: none
  regularizer: none
  average: false
  lr: 0.02
  epochs: 3
  batch_size: 32
  weight_decay: 0.0005
  balance: false
  hidden: 8
  gain: 0.7655744411384292
