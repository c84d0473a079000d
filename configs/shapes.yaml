# The demo's images: a small CNN is trained on the spot, and its concepts are set against the planted shapes.
# Give the images with data.path=FOLDER/labels.csv data.masks=FOLDER/masks.
model:
  name: small-cnn
concepts:
  k: 4  # three shapes and the background
lrp:
  max_images: 12
