# The configuration of trial 1, seed 1001.
# Train it with: pretune train --config config.yaml
# That repeats the exported prompt.
data: /tmp/fixture/colours
backbone: local-dir:/tmp/fixture/backbone
layout: auto
base_classes: half
skip_broken: false
shots: 16
val_shots: 16
test_shots: 4
seed: 1001
augment: light
views: 1
resize: backbone
frames: 8
parameters:
  method: pre
  context_length: 4
  init: a photo of a
  class_position: end
  encoder: none
  fusion: none
  depth: 1
  tcp: false
  tuning: none
  vision: none
  temporal: false
  epochs: 3
  lr: 0.020205409859672886
  batch_size: 32
  weight_decay: 0.0005
  steps_per_shot: 0
  total_steps: 0
  warm_up_rate: 1.0e-05
  one_class_batches: false
  optimizer: sgd
  balance: false
  blend: false
  head: none
  regularizer: anchor
  regularizer_weight: 5.315804351392526
  ensemble: false
  skip_classes: false
  template: a photo of a {}.
  description_weight: 0.0
  average: false
  label_smoothing: 0.0
