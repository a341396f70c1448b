"""A sandbox with a screen, a mouse and a keyboard, which a person can watch and take over."""
