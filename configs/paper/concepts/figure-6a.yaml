# Figure 6a: two topics without supervision; the groups only score them. Laid over figure-6.yaml.
concepts:
  k: 2
  supervision: none
  groups:
    animals: [cow, cat, dog, bird]
    vehicles: [car, aeroplane, bicycle]
