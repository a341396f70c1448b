"""What only the gVisor backend has to show. The rest is in the conformance suite."""
