# Replaced by 1659432a7020
# Prompts in several layers of both towers. Every step runs the image tower, so this wants a GPU.
#
#   pretune search --space deep --data path/to/images

data: digits
backbone: hf-hub:google/siglip-base-patch16-224 # or ViT-B-16:openai, as in the papers
trials: 24
confirm: {top: 3, seeds: 3}

parameters:
  method: [ivlp, maple, promptsrc]
  depth: [3, 6, 9, 12]
  context_length: [2, 4]
  lr: {low: 1e-3, high: 5e-2, log: true} # on SigLIP, IVLP does well at its published 0.0025 and MaPLe at 0.035
