# `stockade serve` in a cluster. docs/kubernetes.md has the overlay that names your registry and the first key.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes/00-namespaces.yaml
  - kubernetes/10-role.yaml
  - kubernetes/20-deny-all.yaml
  - kubernetes/30-server.yaml
configurations:
  - image-fields.yaml
