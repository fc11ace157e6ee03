# Each method once, on the EuroSAT cut: pretune search --space benchmarks/methods.yaml --data CUT

views: 20
precision: bfloat16
select_on: none
rows:
  Zero-shot: {method: zeroshot}
  CoOp: {method: coop}
  KgCoOp: {method: kgcoop}
  ProGrad: {method: prograd, context_length: 4, init: a photo of a}
  CoCoOp: {method: cocoop}
  IVLP: {method: ivlp}
  MaPLe: {method: maple}
  PromptSRC: {method: promptsrc}
  QNet: {method: qnet}
  PRE: {method: pre}
published:
  Zero-shot: {eurosat: [56.48, 64.05, 60.03]}
  CoOp: {eurosat: [91.54, 54.44, 68.28]}
  KgCoOp: {eurosat: [85.64, 64.34, 73.48]}
  ProGrad: {eurosat: [90.11, 60.89, 72.67]}
  CoCoOp: {eurosat: [87.49, 60.04, 71.21]}
  MaPLe: {eurosat: [94.07, 73.23, 82.35]}
  PromptSRC: {eurosat: [92.90, 73.90, 82.32]}
  PRE: {eurosat: [86.23, 64.47, 73.78]}
