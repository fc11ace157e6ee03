# Figure 2 of PRE's appendix.

extends: common.yaml
parameters:
  method: pre
  init: [a photo of a, random]
