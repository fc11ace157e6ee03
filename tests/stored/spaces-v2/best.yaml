# What we would run for the highest H: TCP's prompts for the new classes, and a head for the trained ones.
# No image or name of a new class has a say in any choice.
#
#   pretune search --space best --data path/to/images
#
# Base images cannot show what a prompt does to new classes. So they choose the head, while the anchor, the range of
# rates and the fixed blend keep every trial near the frozen model. docs/searching.md says how these were settled.

data: digits
backbone: ViT-B-16:openai
select_on: base
augment: light
views: 2
trials: 8
asha: {first_rung: 0.33} # later than usual, since its few trials lie close together
confirm: {top: 2, seeds: 3}

enqueue:
  - {head: gda, lr: 0.002, regularizer_weight: 8}
  - {head: gda, lr: 0.004, regularizer_weight: 8}
  - {head: linear, lr: 0.002, regularizer_weight: 8}

parameters:
  method: tcp
  epochs: 40
  batch_size: 256 # a step costs the same at any batch size
  blend: true
  blend_unseen: 0.25
  head: [gda, linear, tip_adapter, clap]
  lr: {low: 1e-3, high: 4e-3, log: true}
  regularizer_weight: {low: 4, high: 16, log: true}
