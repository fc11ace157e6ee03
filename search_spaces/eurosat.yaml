# The encoder search in the PRE paper's setting, with a budget for a GPU.
#
#   PRETUNE_DATA=path/to/DATA pretune search --space search_spaces/eurosat.yaml
#
# DATA/eurosat holds the folder 2750 and split_zhou_EuroSAT.json, as in CoOp. Or pass that folder as --data.
# `pretune data eurosat --download` fetches both.

extends: pre

data: eurosat
backbone: ViT-B-16:openai
views: all # a fresh view every epoch, as published
trials: 128
confirm: {top: 3, seeds: 3}

parameters:
  epochs: 50
  lr: {low: 2e-4, high: 5e-2, log: true} # around the published 0.002
