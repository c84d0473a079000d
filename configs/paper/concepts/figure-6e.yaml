# Figure 6e: land animals, flying objects and land vehicles. Laid over figure-6.yaml.
concepts:
  k: 3
  supervision: labels
  groups:
    land animals: [cow, cat, dog]
    flying: [bird, aeroplane]
    land vehicles: [car, bicycle]
