# A first search: PRE's encoders, each with or without a head. It needs no data of yours, and two cores will do.
#
#   pretune search --space search_spaces/encoders.yaml
#
# A single value is fixed, a list is a choice, and low/high is a range. docs/reference/ lists every key.

extends: pre # which has the encoders, their sizes and the rates

data: backdrops
# Your own images: class folders, or a table of paths and labels (docs/data.md). Or pass --data.
# This search trains on half the classes, to score it on the others. classifier.yaml trains on all.
# data: path/to/my_images

backbone: ViT-B-16:openai
# That is CLIP, as in the paper. For another model, change it or pass --backbone. SigLIP's steps take ten times as long.
# backbone: hf-hub:google/siglip-base-patch16-224

# The top trial is partly luck, so the best two and PRE's defaults run again on fresh seeds.
confirm: {top: 2, seeds: 6}

parameters:
  head: [none, gda, linear]
