# Replaced by 1ff03ca0ba81
# PRE's encoders, with and without KgCoOp's anchor loss, to a confirmed verdict. docs/measurements.md has its result.
#
#   pretune search --space anchor --data path/to/images

data: digits
backbone: hf-hub:google/siglip-base-patch16-224 # or ViT-B-16:openai, as in the papers
trials: 16
confirm: {top: 3, seeds: 3}

parameters:
  method: pre
  epochs: 25
  encoder: [none, bilstm, transformer, mlp]
  regularizer: [none, anchor]
  regularizer_weight: {low: 1, high: 16, log: true} # sampled only with the anchor
  lr: {low: 1e-3, high: 2e-1, log: true}
