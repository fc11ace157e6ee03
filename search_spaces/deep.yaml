# Prompts in several layers of both towers. Every step runs the image tower, so this wants a GPU.
#
#   pretune search --space deep --data path/to/images

data: digits
backbone: ViT-B-16:openai
trials: 24
confirm: {top: 3, seeds: 3}

parameters:
  method: [ivlp, maple, promptsrc]
  depth: [3, 6, 9, 12]
  context_length: [2, 4]
  lr: {low: 1e-3, high: 1e-2, log: true} # around the published 0.0025 and 0.0035
