# Replaced by 2ab4bab45fb2
# PRE's encoder ablations as one search. It needs no data of yours, and two cores will do.
#
#   pretune search --space search_spaces/encoders.yaml
#
# A single value is fixed, a list is a choice, and low/high is a range. docs/reference.md lists every key.

data: digits
# Your own images: class folders, or a table of paths and labels (docs/data.md). Or pass --data.
# This search trains on half the classes, to score it on the others. classifier.yaml trains on all.
# data: path/to/my_images

backbone: hf-hub:google/siglip-base-patch16-224
# CLIP, as in the paper. Or pass --backbone.
# backbone: ViT-B-16:openai

shots: 16
seed: 1
trials: 12
asha: {first_rung: 0.33, reduction: 2}
# One seed a trial keeps this quick, and makes the top row partly luck. To rerun the leaders and the published
# defaults on fresh seeds, uncomment this or add --set confirm=true. A finished search keeps its trials.
# confirm: {top: 3, seeds: 3}

parameters:
  method: pre
  epochs: 12
  encoder: [bilstm, transformer, mlp]
  bottleneck: [32, 64, 128, 256] # sampled only when the encoder is mlp
  context_length: [4, 8, 16]
  shared: [true, false]
  residual: [true, false]
  lr: {low: 1e-3, high: 2e-1, log: true}
