"""Networks: building, training, scoring, saving and loading them."""
