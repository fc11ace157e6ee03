# PRE's Table 3.

extends: main.yaml
shots: [4, 8, 16]
