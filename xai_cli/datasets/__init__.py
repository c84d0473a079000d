"""Tables and images: reading, understanding and splitting them."""
