# A second wall. Many clusters accept it and enforce nothing, so Stockade relies on it only if told to.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stockade-deny-all
  namespace: stockade-sandboxes
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: stockade-sandbox
  policyTypes: [Ingress, Egress]
