# Figure 9: the continuity of V2 on emotions, as the threshold ξ moves through [-1, 1). Laid over table-2.yaml.
continuity:
  thresholds: [-1, -0.8, -0.6, -0.4, -0.2, 0, 0.2, 0.4, 0.6, 0.8]
