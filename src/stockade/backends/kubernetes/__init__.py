"""One pod for each sandbox, through the Kubernetes API."""
