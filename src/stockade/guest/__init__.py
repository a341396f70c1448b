"""What runs beside the agent's code, with its rights. The host treats all of it as hostile, and never imports it."""
