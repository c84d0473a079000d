data:
  name: null
  path: /study/table.csv
  test_path: null
  labels:
  - flu
  - cold
  drop: []
  id: id
  group: null
  nominal: []
  numeric: []
  impute: {}
  positive: []
  none_label: null
  sample: null
  encoding: null
  separator: null
  decimal: null
  header: null
  sheet: null
  masks: null
  classes: []
  lists: all
split:
  kind: kfold
  test_fraction: 0.3333333333333333
  folds: 3
model:
  name: null
  task: null
  factory: null
  weights: null
  labels: []
  scaling: null
  size: null
  crop: null
  interpolation: bilinear
  mean: null
  std: null
train:
  epochs: 40
  batch_size: null
  lr: 0.03
  weight_decay: null
  schedule: cosine
  input_dropout: null
  dropout: 0.3
  members: 2
  thresholds: zero
  finetune: false
  augment: true
  checkpoint_seconds: 60.0
lrp:
  variants: null
  rule: null
  layers: {}
  alpha: null
  beta: null
  gamma: 0.25
  epsilon: 1.0e-06
  threshold: 0.0
  granule: sum
  labels: []
  rows: held-out
  plot: []
  concepts: []
  max_images: 48
  grid: 8
perturb:
  k: null
  replacements:
  - uniform
  - marginal
  - mean
  repeats: null
  steps: null
  max_rows: 2000
continuity:
  thresholds: null
concepts:
  method:
  - nmfx
  k: []
  layer: null
  layers: []
  supervision: null
  groups: {}
  rho: 1.6
  mu: 10.0
  heatmaps: 24
  evidence_images: 100
cache:
  max_gb: 20.0
  precision: auto
  shards: 1
  shard: 0
limits:
  table_mb: 2000.0
  cells: 500000000
  columns: 20000
  megapixels: 150.0
  output_gb: 20.0
  models: 2000
engine:
  kind: local
  workers: null
  cpus: 1
  gpus: 0
  partition: null
  minutes: 120
  memory_gb: null
seed: 0
device: auto
out: /study/runs
from: null
