# The server may enter any pod of the sandboxes' namespace and mount any secret there, so keep nothing else in it.
apiVersion: v1
kind: Namespace
metadata:
  name: stockade-sandboxes
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: Namespace
metadata:
  name: stockade
  labels:
    pod-security.kubernetes.io/enforce: restricted
