# Figure 1 of PRE's appendix.

extends: common.yaml
parameters:
  method: pre
  context_length: [4, 8, 16]
