# The space that search-work.json was drawn from.

shots: 16
seed: 1
trials: 12
asha: {first_rung: 0.33, reduction: 2}
parameters:
  method: pre
  epochs: 12
  encoder: [bilstm, transformer, mlp]
  bottleneck: [32, 64, 128, 256] # sampled only when the encoder is mlp
  context_length: [4, 8, 16]
  shared: [true, false]
  residual: [true, false]
  lr: {low: 1e-3, high: 2e-1, log: true}
