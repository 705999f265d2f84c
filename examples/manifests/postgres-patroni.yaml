# PostgreSQL under Patroni: port 5432 leads to the primary, and 5433 to the replicas.
# Port 5434 leads to the replicas too, and to the primary while no replica passes.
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
---
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata:
  name: postgres-reads
spec:
  peerSelector:
    matchLabels: {app: postgres}
  # A Patroni callback keeps this label on the primary; see docs/databases.md.
  # Until it is set, the primary takes its share of the reads.
  backupSelector:
    matchLabels: {role: primary}
  ports: [{port: 5434, targetPort: postgres}]
  algorithm: LeastConnections
  healthCheck:
    # The primary passes this check too.
    httpGet: {port: patroni, path: "/read-only?lag=16MB"}
    periodSeconds: 1
    timeoutSeconds: 3
    failureThreshold: 2
  onLivenessLoss: TrustHealthCheck
