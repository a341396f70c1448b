"""What is particular to the native backend."""
