# PRE's encoder ablations as one search, on one seed.
#
#   pretune search --space pre --data path/to/images

data: digits
backbone: ViT-B-16:openai

shots: 16
val_shots: 32 # twice the default: the more trials there are, the more one of them owes to luck on few images
seed: 1
trials: 24
asha: {first_rung: 0.2, reduction: 2}

parameters:
  method: pre
  epochs: 30
  encoder: [bilstm, transformer, mlp]
  bottleneck: [32, 64, 128, 256] # sampled only when the encoder is mlp
  context_length: [4, 8, 16]
  shared: [true, false]
  residual: [true, false]
  lr: {low: 1e-3, high: 1e-1, log: true}
