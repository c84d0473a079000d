# The bundled yeast genes (Elisseeff and Weston 2001), with every default. It serves all four table commands.
data:
  name: yeast
