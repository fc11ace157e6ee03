# What benchmarks/candidates.py runs.

settings:
  encoders: [vit_small_patch14_dinov2.lvd142m]
  select_on: base
  augment: light
  views: 2
  image_precision: int8

# Spaces that need all that the candidates do.
needs:
  others: {method: tcp, head: kernel, ensemble: [false, true]}
  towers: {method: tcp, head: kernel, tuning: lora, tuning_from: 10}

# As published, but for the crops and views above. Those that take hundreds of steps or pass the image tower are left out.
presets:
  zeroshot: {method: zeroshot}
  pre: {method: pre}
  kgcoop: {method: kgcoop}
  tcp: {method: tcp}
  gda: {method: gda, head_reads: backbone}
  tip_adapter: {method: tip_adapter, head_reads: backbone}
  clap: {method: clap, head_reads: backbone}
  frozen: {method: frozen, head_reads: backbone}

# A portfolio's candidates are each of these prompts with each of these endings.
prompts:
  frozen: {method: frozen}
  tcp: &tcp {method: tcp, epochs: 40, batch_size: 256}
  tcp_fast: {<<: *tcp, lr: 0.004}
  tcp_loose: {<<: *tcp, regularizer_weight: 2}
  tcp_templates: {<<: *tcp, ensemble: true}
  kgcoop: &kgcoop {method: kgcoop, epochs: 40, batch_size: 256, lr: 0.004}
  deep: &deep {<<: *kgcoop, depth: 9, optimizer: adam, lr: 0.002}
  text_lora: &text {method: frozen_prompt, tuning: lora, tuning_towers: text, tuning_from: 7, regularizer: anchor,
                    optimizer: adamw, lr: 0.002, epochs: 40, batch_size: 256}
  lora_loose: {<<: *text, tuning_from: 1, regularizer_weight: 2}
  text_mmrlpp: {<<: *text, tuning: mmrlpp, lr: 0.001}
  anchoropt: {method: anchoropt, epochs: 40, batch_size: 256, lr: 0.01}
endings:
  kernel: &kernel {head: kernel, kernel_prior: 2, kernel_shrinkage: 1, kernel_ridge: 0.1, unseen_centring: 0.5}
  gda: {head: gda, unseen_centring: 0.5}
  uncentred: {<<: *kernel, unseen_centring: 0}

towers:
  image_lora: &tower {<<: *kernel, method: frozen_prompt, tuning: lora, tuning_from: 10, regularizer: cosine,
                      regularizer_weight: 2, optimizer: adamw, lr: 0.002, total_steps: 100, epochs: 10, batch_size: 4}
  image_mmrlpp: {<<: *tower, tuning: mmrlpp}

# What a researcher's search chooses among: prompts without heads, from tightly held to free.
tuned:
  held_tcp: *tcp
  loose_tcp: {<<: *tcp, regularizer_weight: 0.5}
  held_context: *kgcoop
  held_deep: *deep
  free_context: {method: coop, epochs: 40, batch_size: 256, lr: 0.004}
  fast_context: {method: coop, epochs: 40, batch_size: 256, lr: 0.04}
  slow_pre: {method: pre, epochs: 40, batch_size: 256, lr: 0.001}
  fast_pre: {method: pre, epochs: 40, batch_size: 256, lr: 0.02}
