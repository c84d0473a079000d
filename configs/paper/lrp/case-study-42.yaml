# Leave-one-out on 42 patients, as in the paper. Laid over case-study.yaml.
data:
  sample: 42
split:
  kind: loo
