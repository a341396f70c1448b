"""The gVisor backend: `runsc` on an OCI bundle, with no daemon."""
