apiVersion: v1
kind: Namespace
metadata:
  name: peer-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
# Some clusters admit this priority class only where a quota covers it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: critical-pods
  namespace: peer-system
spec:
  hard:
    pods: "20"
  scopeSelector:
    matchExpressions:
    - {scopeName: PriorityClass, operator: In, values: [system-cluster-critical]}
