# PRE's Table 4.

extends: encoders.yaml
parameters:
  residual: [true, false]
