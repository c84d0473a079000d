# Figure 8: the same for V3 and the third label of emotions. Laid over figures-5-to-7.yaml.
lrp:
  variants: [v1, v2, v3, v4]
