# Figures 5, 6 and 7: Hamming loss as the five top attributes are replaced by uniform draws.
lrp:
  variants: [v1, v2, v4]
perturb:
  k: 5
  replacements: [uniform]
  repeats: 5
  max_rows: 600
