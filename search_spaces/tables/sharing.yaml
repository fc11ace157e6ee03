# Table 2 of PRE's appendix.

extends: encoders.yaml
parameters:
  shared: [true, false]

published: # Base, New and H
  encoder=bilstm shared=true: {average: [82.02, 71.90, 76.22]}
  encoder=bilstm shared=false: {average: [82.72, 69.02, 74.60]}
  encoder=transformer shared=true: {average: [82.05, 71.55, 75.66]}
  encoder=transformer shared=false: {average: [81.49, 70.21, 74.97]}
  encoder=mlp shared=true: {average: [78.77, 72.04, 75.00]}
  encoder=mlp shared=false: {average: [80.26, 72.07, 75.54]}
