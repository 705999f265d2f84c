# PostgreSQL under Patroni: port 5432 leads to the primary, and 5433 to the replicas.
# Each member runs, with a token from "kubectl peering invite peer --labels app=postgres":
#
#   peer-agent --join TOKEN --port postgres=5432 --port patroni=8008
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata:
  name: postgres-primary
spec:
  peerSelector:
    matchLabels: {app: postgres}
  ports: [{port: 5432, targetPort: postgres}]
  healthCheck:
    httpGet: {port: patroni, path: /primary}
    periodSeconds: 1
    timeoutSeconds: 3
    failureThreshold: 2
  # A member whose agent has died keeps its traffic for as long as it passes the check.
  onLivenessLoss: TrustHealthCheck
---
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata:
  name: postgres-replicas
spec:
  peerSelector:
    matchLabels: {app: postgres}
  ports: [{port: 5433, targetPort: postgres}]
  algorithm: LeastConnections
  healthCheck:
    httpGet: {port: patroni, path: "/replica?lag=16MB"}
    periodSeconds: 1
    timeoutSeconds: 3
    failureThreshold: 2
  onLivenessLoss: TrustHealthCheck
