"""Image sets: finding, checking and decoding their files."""
