"""What the server keeps for its keys from one start to the next: sandboxes, snapshots, volumes and secrets."""
