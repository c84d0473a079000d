# The appendix's remark on supervision in the medical tasks. Laid over figure-2.yaml or figures-3-and-5.yaml.
concepts:
  supervision: labels
  evidence_images: 8
