# The space `anchor` on SigLIP, which needs higher rates.

extends: anchor
backbone: hf-hub:google/siglip-base-patch16-224

parameters:
  lr: {low: 1e-3, high: 2e-1, log: true}
