apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: peer-apiserver
  namespace: peer-system
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: peer-apiserver
