"""A sandbox's lifecycle and its verbs: run code, run a command, move files."""
