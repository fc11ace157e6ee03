# PRE's Figure 3.

extends: common.yaml
parameters:
  method: pre
  encoder: [bilstm, transformer, mlp]
