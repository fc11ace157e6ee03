# The methods that prompt only the text and see only cached features, in one search.
# Each gets as many trials as the others, and also runs as a baseline.
#
#   pretune search --space methods --data path/to/images

data: digits
backbone: ViT-B-16:openai
trials: 24
equal_budget: method # add equal_time: 5m for equal training time instead
confirm: {seeds: 3} # each method's best

parameters:
  method: [coop, pre, kgcoop, prograd]
  epochs: 25 # the same for all, where the papers have 50 to 200
  batch_size: 32
  lr: {low: 2e-4, high: 2e-2, log: true} # a factor of ten each way from the published rate
