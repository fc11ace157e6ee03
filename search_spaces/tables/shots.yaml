# PRE's Table 3.

extends: main.yaml
shots: [4, 8, 16]

published: # Base, New and H
  method=coop shots=4: {average: [79.33, 66.02, 71.47]}
  method=coop shots=8: {average: [81.67, 66.29, 71.89]}
  method=coop shots=16: {average: [83.32, 66.92, 73.34]}
  method=cocoop shots=4: {average: [76.51, 71.48, 73.68]}
  method=cocoop shots=8: {average: [78.67, 70.78, 74.14]}
  method=cocoop shots=16: {average: [80.89, 70.99, 74.47]}
  method=prograd shots=4: {average: [79.15, 70.40, 74.11]}
  method=prograd shots=8: {average: [80.55, 70.84, 75.00]}
  method=prograd shots=16: {average: [80.96, 70.30, 75.58]}
  method=pre shots=4: {average: [78.62, 71.31, 74.46]}
  method=pre shots=8: {average: [79.84, 71.49, 75.07]}
  method=pre shots=16: {average: [82.02, 71.90, 76.22]}
