# Figure 2 of PRE's appendix.

extends: common.yaml
parameters:
  method: pre
  init: [a photo of a, random]

published: # Base, New and H
  init='a photo of a': {average: [82.02, 71.90, 76.22]}
