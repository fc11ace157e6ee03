# Figure 1 of PRE's appendix.

extends: common.yaml
parameters:
  method: pre
  context_length: [4, 8, 16]

published: # Base, New and H
  context_length=4: {average: [82.02, 71.90, 76.22]}
