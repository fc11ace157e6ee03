# PRE's Figure 3.

extends: common.yaml
parameters:
  method: pre
  encoder: [bilstm, transformer, mlp]

published: # Base, New and H
  encoder=bilstm: {average: [82.02, 71.90, 76.22]}
  encoder=transformer: {average: [82.05, 71.55, 75.98]}
  encoder=mlp: {average: [78.77, 72.04, 75.00]}
