# Figures 10 to 14: every variant's relevance for the patients of case-study.yaml, one of whom is drawn.
lrp:
  variants: [v1, v2, v3, v4]
