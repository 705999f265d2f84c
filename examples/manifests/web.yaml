# Port 8080 of the default provider, over the peers labelled app=web.
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata:
  name: web
spec:
  peerSelector:
    matchLabels: {app: web}
  ports:
  - port: 8080
    targetPort: http
