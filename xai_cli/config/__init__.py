"""One typed description of an experiment, from a YAML file and dotted overrides. Never imports torch."""
