"""The caller's functions and tools, as a guest calls them. This is trusted code: a hostile guest chooses each call."""
