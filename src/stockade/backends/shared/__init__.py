"""What more than one backend needs. Nothing here imports a backend."""
