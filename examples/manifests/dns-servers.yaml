# DNS servers behind one address, with UDP and TCP on port 53.
# Each runs, with a token from "kubectl peering invite peer --labels app=dns":
#
#   peer-agent --join TOKEN --port dns-tcp=53 --port dns=53/udp
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata:
  name: dns
spec:
  peerSelector:
    matchLabels: {app: dns}
  ports:
  - {name: dns, port: 53, protocol: UDP}
  - {name: dns-tcp, port: 53}
  # UDP has no check of its own, so the TCP port speaks for both.
  healthCheck:
    tcpSocket: {port: dns-tcp}
    periodSeconds: 1
    failureThreshold: 2
