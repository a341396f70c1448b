"""The node agent, and the Slurm and PBS backends."""
