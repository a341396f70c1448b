"""The outpost, and the Slurm and PBS backends."""
