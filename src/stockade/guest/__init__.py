"""What runs inside a sandbox. The host treats all of it as hostile."""

GUEST_ID = 1000  # its user and its group, as it sees them
