# Figure 6c: flying against not flying. Laid over figure-6.yaml.
concepts:
  k: 2
  supervision: labels
  groups:
    flying: [bird, aeroplane]
    not flying: [cow, cat, dog, car, bicycle]
