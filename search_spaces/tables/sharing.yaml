# Table 2 of PRE's appendix.

extends: encoders.yaml
parameters:
  shared: [true, false]
