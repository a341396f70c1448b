"""What runs inside a sandbox. The host treats all of it as hostile."""
