"""What the host and a guest say to each other. Only `channel` is the host's alone; the rest needs no library."""
