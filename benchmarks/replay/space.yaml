# The space whose every configuration `run_table.py` trains, with lr at a few values of its range.

backbone: ViT-B-16:openai
views: 2

parameters:
  method: [coop, pre, kgcoop, tcp]
  epochs: [10, 30]
  batch_size: 32
  context_length: [4, 16]
  residual: [true, false] # only for pre
  regularizer_weight: [2, 8] # only for kgcoop and tcp
  lr: {low: 1.3e-4, high: 9.3e-2, log: true}
