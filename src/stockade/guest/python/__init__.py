"""The processes that run the agent's Python: the kernel and scripts. Both are forks of one loaded fork server."""
