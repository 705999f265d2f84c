# Balances over the host cluster's kube-apiservers, which the server discovers.
# "edge" is a haproxy or remote provider in the server's --provider-config.
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata:
  name: kube-apiserver
  namespace: kube-system
spec:
  provider: edge
  peerSelector:
    matchLabels:
      peering.peer-apiserver.io/role: kube-apiserver
  ports:
  - name: https
    port: 6443
  # Clients keep their connections, so this refills a server after its restart.
  algorithm: LeastConnections
  # Discovery follows /readyz. This check is for cutting the connections to a frozen
  # server, so it must pass during a graceful shutdown and while etcd is slow.
  healthCheck:
    httpGet:
      scheme: HTTPS
      path: /livez?exclude=etcd
    periodSeconds: 1
    timeoutSeconds: 1
    failureThreshold: 2
  # Time for --goaway-chance to move a drained server's clients. Watches are then cut.
  drainTimeoutSeconds: 60
  # Deleting this object by mistake must not take the control plane's address away.
  deletionPolicy: Retain
