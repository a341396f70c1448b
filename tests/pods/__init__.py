"""The Kubernetes backend, on the cluster of .ci/rigs/kubernetes.sh."""
