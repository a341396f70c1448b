apiVersion: v1
kind: ServiceAccount
metadata:
  name: stockade
  namespace: stockade
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stockade
  namespace: stockade-sandboxes
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, list, watch]
  # A WebSocket opens with GET. Kubernetes 1.35 and later ask for `create` as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
  # Used only with network_policy_enforced, to see that the deny-all policy is there and that no other opens it.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stockade
  namespace: stockade-sandboxes
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: stockade
subjects:
  - kind: ServiceAccount
    name: stockade
    namespace: stockade
