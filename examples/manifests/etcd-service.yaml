# Publishes the healthy members of etcd as etcd.kube-system.svc.cluster.local:2379.
# The server must run in aggregated mode, with --discover-etcd-servers.
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata:
  name: etcd
  namespace: kube-system
spec:
  provider: service
  peerSelector:
    matchLabels:
      peering.peer-apiserver.io/role: etcd
  ports:
  - name: client
    port: 2379
    targetPort: client
