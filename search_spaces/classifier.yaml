# A classifier for your own images: chosen by cross-validation, calibrated, and in the end fitted to every image.
#
#   pretune search --space classifier --data path/to/my_images --out my_classifier
#   pretune predict my_classifier path/to/new_images
#
# The data is a folder of class folders, or a table of paths and labels. docs/classifier.md has the rest.

backbone: ViT-B-16:openai
encoders: [vit_small_patch14_dinov2.lvd142m] # it sees shapes and textures that CLIP misses

select_on: cross_validation
base_classes: all
# class_names: {n01440764: tench} # words for the model, where your folders' names are not
shots: all
augment: none # so each image is encoded once
resize: pad # nothing is cropped away
trials: 8

# The first five need no training, and end within seconds of the encoding.
enqueue:
  - {method: frozen, head: kernel, head_reads: all, kernel_sharpness: 1, kernel_ridge: 0.1}
  - {method: frozen, head: kernel, head_reads: all, kernel_sharpness: 2, kernel_ridge: 0.01}
  - {method: frozen, head: kernel, head_reads: backbone, kernel_sharpness: 0.25, kernel_ridge: 0.01}
  - {method: frozen, head: gda, head_reads: all}
  - {method: frozen, head: linear, head_reads: all}
  - {method: pre, head: kernel, head_reads: all, kernel_sharpness: 1, kernel_ridge: 0.1, encoder: none, regularizer: anchor,
     lr: 0.004}

parameters:
  method: [frozen, pre]
  head: [kernel, gda, linear]
  head_reads: [all, backbone]
  kernel_sharpness: [0.25, 1, 2]
  kernel_ridge: [0.01, 0.03, 0.1, 0.25, 1]
  kernel_prior: 2
  kernel_shrinkage: 1
  # For the prompts:
  total_steps: 100
  epochs: 10 # only cuts the steps into parts, for pruning
  batch_size: 256 # a step costs the same at any batch size
  balance: true # classes may differ widely in size
  encoder: [none, bilstm, mlp]
  regularizer: [none, anchor]
  lr: {low: 1e-3, high: 2e-2, log: true}
