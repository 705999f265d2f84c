# Balances over the host cluster's kube-apiservers, which the server discovers.
# "edge" is a provider that runs HAProxy, as from: kubectl peering invite balancer --provider edge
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
  # Clients keep their connections, so a restarted server has the fewest. This sends new ones to it.
  algorithm: LeastConnections
  # Discovery already stops new connections when /readyz fails. This check only cuts the connections to a frozen
  # server, so it must pass during a graceful shutdown and while etcd is slow.
  healthCheck:
    httpGet:
      scheme: HTTPS
      path: /livez?exclude=etcd
    periodSeconds: 1
    timeoutSeconds: 1
    failureThreshold: 2
  # This gives --goaway-chance time to move a drained server's clients. Watches still open then are cut.
  drainTimeoutSeconds: 60
  # Deleting this object by mistake must not take the control plane's address away.
  deletionPolicy: Retain
