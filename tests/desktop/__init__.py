"""The desktop, against a real X server and a real browser on each side."""
