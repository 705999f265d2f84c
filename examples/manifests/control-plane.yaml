# One address, 192.0.2.100:8443, in front of three kube-apiservers. Give this file to
# "peer-balancer --bootstrap" before the cluster exists, and to "kubectl apply" later.
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBProvider
metadata:
  name: control-plane
spec:
  addresses: [192.0.2.100]
  announce: Layer2
  allow:
    namespaces: [kube-system]
---
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: PeerEndpoint
metadata: {name: cp-1, namespace: kube-system, labels: {app: kube-apiserver}}
spec:
  addresses: [192.0.2.1]
  ports: [{name: https, port: 6443}]
  # A server runs the probe, so it has no effect before the file is applied.
  probe: {httpGet: {scheme: HTTPS, path: /readyz}, periodSeconds: 1}
---
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: PeerEndpoint
metadata: {name: cp-2, namespace: kube-system, labels: {app: kube-apiserver}}
spec:
  addresses: [192.0.2.2]
  ports: [{name: https, port: 6443}]
  probe: {httpGet: {scheme: HTTPS, path: /readyz}, periodSeconds: 1}
---
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: PeerEndpoint
metadata: {name: cp-3, namespace: kube-system, labels: {app: kube-apiserver}}
spec:
  addresses: [192.0.2.3]
  ports: [{name: https, port: 6443}]
  probe: {httpGet: {scheme: HTTPS, path: /readyz}, periodSeconds: 1}
---
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata:
  name: control-plane
  namespace: kube-system
spec:
  provider: control-plane
  addresses: [192.0.2.100]
  peerSelector:
    matchLabels: {app: kube-apiserver}
  ports:
  # On a control-plane machine, kube-apiserver has port 6443 of every address.
  - name: https
    port: 8443
  # Clients keep their connections, so a restarted server has the fewest. This sends new ones to it.
  algorithm: LeastConnections
  # A failure cuts a server's connections, so the check must pass during a graceful shutdown and while etcd is slow.
  healthCheck:
    httpGet:
      scheme: HTTPS
      path: /livez?exclude=etcd
    periodSeconds: 1
    timeoutSeconds: 1
    failureThreshold: 2
  drainTimeoutSeconds: 60
  # Deleting this object by mistake must not take the control plane's address away.
  deletionPolicy: Retain
