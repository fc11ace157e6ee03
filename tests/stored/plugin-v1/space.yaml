data: images
backbone: local-dir:siglip
views: 2
trials: 3
concurrency: 1
plugins: [my_encoder.py]
parameters:
  encoder: my_gru
  hidden: [4, 8]
  gain: {low: 0.1, high: 1, log: true}
  epochs: 3
  lr: 0.02
