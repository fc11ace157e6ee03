# Replaced by 52083ca6c111
# QNet's fusion ablations, on our reconstruction of it. Each image has a text pass of its own, so this wants a GPU.
#
#   pretune search --space fusion --data path/to/images
#
# With `--set depth=1 --set vision=none`, only the fusion is left, and it runs on cached features.

data: digits
backbone: hf-hub:google/siglip-base-patch16-224 # or ViT-B-16:openai, as in the papers
trials: 32
confirm: {top: 3, seeds: 3}

parameters:
  method: qnet
  fusion: [add, quaternion, quaternion_separate, concat, mlp, adapter, cross_attention]
  fusion_skip: [false, true] # this and the next two are sampled only where they apply
  zero_real_axis: [true, false]
  quaternion_init: [glorot, he]
  lr: {low: 1e-3, high: 1e-1, log: true} # from CLIP's 0.0035 to what SigLIP needs
