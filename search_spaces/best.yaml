# What we would run for the highest H: a portfolio of unlike prompts, some trials near the best, and their ensemble.
# No image or name of a new class has a say in any choice.
#
#   pretune search --space best --data path/to/images --time 10m
#
# Base images cannot show what a prompt does to new classes, so every trial is held near the frozen model.

data: digits
backbone: ViT-B-16:openai
encoders: [vit_small_patch14_dinov2.lvd142m] # for the heads
select_on: base
augment: light
views: 2
trials: 10 # unless you give --time
members: 12
asha: false # a pruned trial could be no member

# From cheap to costly, as benchmarks/portfolio.py builds it.
portfolio:
  - {method: frozen, head: kernel}
  - {method: anchoropt, lr: 0.01, head: gda}
  - {method: kgcoop, lr: 0.002, depth: 9, optimizer: adam, head: gda}
  - {method: tcp, regularizer_weight: 2, head: kernel}
  - {method: tcp, ensemble: true, head: gda}
  - {method: tcp, lr: 0.004, head: kernel}
  - {method: tcp, head: gda}
  - {method: frozen_prompt, tuning: lora, tuning_towers: text, tuning_from: 1, regularizer: anchor, optimizer: adamw,
     lr: 0.002, regularizer_weight: 2, head: gda}

parameters:
  method: tcp
  epochs: 40
  batch_size: 256 # a step costs the same at any batch size
  unseen_centring: 0.5
  head: [kernel, gda]
  kernel_ridge: 0.1
  kernel_prior: 2
  kernel_shrinkage: 1
  lr: {low: 1e-3, high: 4e-3, log: true}
  regularizer_weight: {low: 2, high: 16, log: true}
