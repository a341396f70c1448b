"""The gate's own tests. What every backend must pass as well is in conformance/test_gate.py and test_network.py."""
