# PRE's encoder ablations as one search. It needs no data of yours, and two cores will do.
#
#   pretune search --space search_spaces/encoders.yaml
#
# A single value is fixed, a list is a choice, and low/high is a range. docs/reference.md lists every key.

data: digits
# Your own images: class folders, or a table of paths and labels (docs/data.md). Or pass --data.
# This search trains on half the classes, to score it on the others. classifier.yaml trains on all.
# data: path/to/my_images

backbone: ViT-B-16:openai
# That is CLIP, as in the paper. For another model, change it or pass --backbone. SigLIP's steps take ten times as long.
# backbone: hf-hub:google/siglip-base-patch16-224

shots: 16
val_shots: 32 # twice the default: the more trials there are, the more one of them owes to luck on few images
seed: 1
trials: 24
asha: {first_rung: 0.2, reduction: 2}
# One seed a trial keeps this quick, and makes the top row partly luck. To rerun the leaders and the published
# defaults on fresh seeds, uncomment this or add --set confirm=true. A finished search keeps its trials.
# confirm: {top: 3, seeds: 3}

parameters:
  method: pre
  epochs: 30
  encoder: [bilstm, transformer, mlp]
  bottleneck: [32, 64, 128, 256] # sampled only when the encoder is mlp
  context_length: [4, 8, 16]
  shared: [true, false]
  residual: [true, false]
  lr: {low: 1e-3, high: 1e-1, log: true}
