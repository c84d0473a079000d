"""Many runs as one: sweeps and reproductions. Jobs are processes of their own, so nothing here imports torch."""
