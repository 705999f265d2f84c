# MariaDB: port 3306 leads to the members that are not read-only. MariaDB blocks a host whose
# connections keep ending before the login, so this check logs in. It needs a user with no
# password and no privileges, for each balancer host:
#
#   CREATE USER balancer@'192.0.2.1';
#
# Each member runs, with a token from "kubectl peering invite peer --labels app=mariadb":
#
#   peer-agent --join TOKEN --port mariadb=3306
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata:
  name: mariadb-primary
spec:
  peerSelector:
    matchLabels: {app: mariadb}
  ports: [{port: 3306, targetPort: mariadb}]
  healthCheck:
    tcpSocket:
      # Line by line:
      #   the start of a handshake response: its length, protocol 4.1, and UTF-8
      #   the user "balancer", and an empty password
      #   COM_QUERY: SELECT CONCAT('read_only=',@@read_only)
      #   COM_QUIT
      sendHex: "\
        2a0000010182000000000001210000000000000000000000000000000000000000000000\
        62616c616e6365720000\
        280000000353454c45435420434f4e4341542827726561645f6f6e6c793d272c4040726561645f6f6e6c7929\
        0100000001"
      expect: "read_only=OFF"
    periodSeconds: 1
    timeoutSeconds: 3
    failureThreshold: 2
  # A member whose agent has died keeps its traffic for as long as it passes the check.
  onLivenessLoss: TrustHealthCheck
