# PRE's Table 2. Each method has its own published schedule.

extends: common.yaml
parameters:
  method: [coop, cocoop, prograd, pre]
