# Replaced by 7303fa6a7582
# The methods that prompt only the text and see only cached features, in one search. Each also runs as a baseline.
#
#   pretune search --space methods --data path/to/images

data: digits
backbone: hf-hub:google/siglip-base-patch16-224 # or ViT-B-16:openai, as in the papers
trials: 24
confirm: {top: 3, seeds: 3}

parameters:
  method: [coop, pre, kgcoop, prograd]
  epochs: 25 # the same for all, where the papers have 50 to 200
  batch_size: 32
  lr: {low: 1e-3, high: 3e-1, log: true} # from CLIP's published 0.002 to what SigLIP needs
