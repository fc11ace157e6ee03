# Tuning inside the towers, beside a prompt and a head. Every step runs the upper layers, so this wants a GPU.
#
#   pretune search --space towers --data path/to/images
#
# Each first layer that is listed keeps 600 kB on disk for every view of every image.

data: digits
backbone: ViT-B-16:openai
augment: mild
views: 4
trials: 24
confirm: {top: 2, seeds: 3}

enqueue:
  - {tuning: mmrl, tuning_from: 7, tuning_towers: both, tcp: false, head: none, lr: 0.001}
  - {tuning: lora, tuning_from: 7, tuning_towers: both, tcp: false, head: gda, lr: 0.001}
  - {tuning: norms, tuning_from: 7, tuning_towers: both, tcp: false, head: prototypes, lr: 0.001}
  - {tuning: layers, tuning_from: 10, tuning_towers: both, tcp: false, head: none, lr: 0.001}

parameters:
  method: coop
  optimizer: adamw
  epochs: 10
  batch_size: 4
  regularizer: cosine
  blend: true
  tuning: [mmrl, lora, norms, layers]
  tuning_from: [7, 10]
  tuning_towers: [both, image]
  tcp: [false, true]
  head: [none, gda, prototypes]
  lr: {low: 2e-4, high: 2e-3, log: true} # around MMRL's rate, and above CLIP-LoRA's for its far longer schedule
  regularizer_weight: {low: 0.1, high: 8, log: true}
