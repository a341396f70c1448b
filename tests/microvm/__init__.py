"""The microVM backends, beyond the conformance suite."""
