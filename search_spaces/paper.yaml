# The encoder search under the papers' protocol: CLIP ViT-B/16, PRE's eight data sets, and no new class in any choice.
# It wants a GPU, and the data sets under PRETUNE_DATA (docs/benchmarks.md).
#
#   pretune search --space paper

extends: pre
data: [caltech101, oxford_pets, stanford_cars, oxford_flowers, food101, fgvc_aircraft, dtd, eurosat]
backbone: ViT-B-16:openai
protocol: paper
val_shots: null # the protocol's
trials: 64
confirm: {top: 3, seeds: 3}

parameters:
  epochs: 50
  lr: {low: 2e-4, high: 2e-2, log: true} # a factor of ten each way from the published rate
