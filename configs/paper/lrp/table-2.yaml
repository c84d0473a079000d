# Table II: the continuity of the four variants. The reproduction sets lrp.labels to each data set's third label.
lrp:
  variants: [v1, v2, v3, v4]
continuity:
  thresholds: [0] # for the model's Hamming loss
