# Publishes the SRV records from which etcd bootstraps with --discovery-srv=etcd.default.ZONE.
# The server needs a provider of the kind dns, named dns. See docs/dns.md.
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata:
  name: etcd
spec:
  provider: dns
  peerSelector:
    matchLabels:
      app: etcd
  # With TLS, etcd looks for the names etcd-server-ssl and etcd-client-ssl.
  ports:
  - name: etcd-server
    port: 2380
  - name: etcd-client
    port: 2379
  parameters:
    # No member is Ready until it has found the others.
    publishNotReadyAddresses: "true"
