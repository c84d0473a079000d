# The case study, cross-validated on all patients. Laid over configs/myocardial.yaml, which names the columns.
data:
  none_label: no complication # the paper's l1
split:
  kind: kfold
train:
  thresholds: zero
