"""Concept discovery, and the evidence for each concept. Knows no config, path or figure."""
