# The methods that prompt only the text and see only cached features, in one search. Each also runs as a baseline.
#
#   pretune search --space methods --data path/to/images

data: digits
backbone: ViT-B-16:openai
trials: 24
confirm: {top: 3, seeds: 3}

parameters:
  method: [coop, pre, kgcoop, prograd]
  epochs: 25 # the same for all, where the papers have 50 to 200
  batch_size: 32
  lr: {low: 2e-4, high: 2e-2, log: true} # a factor of ten each way from the published rate
