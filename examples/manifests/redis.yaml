# Redis with replicas: port 6379 leads to the primary. Each member runs, with a token
# from "kubectl peering invite peer --labels app=redis":
#
#   peer-agent --join TOKEN --port redis=6379
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata:
  name: redis-primary
spec:
  peerSelector:
    matchLabels: {app: redis}
  ports: [{port: 6379, targetPort: redis}]
  healthCheck:
    tcpSocket:
      # QUIT makes a replica close the connection, so it fails at once and not at the timeout.
      # If Redis needs a password, begin with "AUTH balancer PASSWORD\r\n". Whoever may read
      # this binding can read that, so allow the user nothing but INFO.
      send: "INFO replication\r\nQUIT\r\n"
      expect: "role:master"
    periodSeconds: 1
    timeoutSeconds: 3
    failureThreshold: 2
  # A member whose agent has died keeps its traffic for as long as it passes the check.
  onLivenessLoss: TrustHealthCheck
