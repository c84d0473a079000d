# Figure 6b: animals against vehicles. Laid over figure-6.yaml.
concepts:
  k: 2
  supervision: labels
  groups:
    animals: [cow, cat, dog, bird]
    vehicles: [car, aeroplane, bicycle]
