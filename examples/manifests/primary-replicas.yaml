# A database outside the cluster, as two names inside it: db-primary for writes and
# db-replicas for reads. This file leaves out the label "role", so that applying it again
# cannot undo a failover. Set the roles once:
#
#   kubectl label peerendpoint db-1 role=primary
#   kubectl label peerendpoint db-2 db-3 role=replica
#
# To fail over, remove the old primary's role before you set the new one's:
#
#   kubectl label peerendpoint db-1 role-
#   (make db-1 read-only or stop it, and promote db-2)
#   kubectl label peerendpoint db-2 role=primary --overwrite
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: PeerEndpoint
metadata:
  name: db-1
  labels: {app: db}
spec:
  addresses: [192.0.2.11]
  hostname: db-1
  ports: [{name: pg, port: 5432}]
  probe: {periodSeconds: 1}
---
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: PeerEndpoint
metadata:
  name: db-2
  labels: {app: db}
spec:
  addresses: [192.0.2.12]
  hostname: db-2
  ports: [{name: pg, port: 5432}]
  probe: {periodSeconds: 1}
---
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: PeerEndpoint
metadata:
  name: db-3
  labels: {app: db}
spec:
  addresses: [192.0.2.13]
  hostname: db-3
  ports: [{name: pg, port: 5432}]
  probe: {periodSeconds: 1}
---
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata:
  name: db-primary
spec:
  provider: service
  peerSelector:
    matchLabels: {app: db, role: primary}
  ports: [{name: pg, port: 5432}]
  # An unreachable primary may have been replaced by a failover, so it must get no more writes.
  onLivenessLoss: RemoveBackends
---
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata:
  name: db-replicas
spec:
  provider: service
  peerSelector:
    matchLabels: {app: db, role: replica}
  ports: [{name: pg, port: 5432}]
  parameters:
    # With a cluster IP, kube-proxy spreads the connections.
    clusterIP: Auto
