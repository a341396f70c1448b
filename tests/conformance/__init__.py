"""What every backend must do. `support/backends.py` lists the backends."""
