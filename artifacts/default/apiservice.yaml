apiVersion: v1
kind: Service
metadata:
  name: peer-apiserver
  namespace: peer-system
spec:
  selector:
    app.kubernetes.io/name: peer-apiserver
  ports:
  - name: https
    port: 443
    targetPort: https
---
# The server sets spec.caBundle.
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1alpha1.peering.peer-apiserver.io
spec:
  group: peering.peer-apiserver.io
  version: v1alpha1
  groupPriorityMinimum: 1000
  versionPriority: 15
  service:
    name: peer-apiserver
    namespace: peer-system
    port: 443
