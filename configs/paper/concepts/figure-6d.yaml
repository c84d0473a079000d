# Figure 6d: three topics without supervision; the groups only score them. Laid over figure-6.yaml.
concepts:
  k: 3
  supervision: none
  groups:
    land animals: [cow, cat, dog]
    flying: [bird, aeroplane]
    land vehicles: [car, bicycle]
