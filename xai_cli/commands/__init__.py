"""One module per command: a config goes in, and a run directory comes out."""
