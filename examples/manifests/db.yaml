# Port 5432 of the balancer hosts of "edge", over the peers labelled app=db. To join those, run what these print:
#
#   kubectl peering invite balancer --provider edge --uses 2
#   kubectl peering invite peer --labels app=db --uses 3    # add --port pg=5432
#
# Every peer gets connections. To reach only a primary, see postgres-patroni.yaml.
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata:
  name: db
spec:
  provider: edge
  peerSelector:
    matchLabels: {app: db}
  ports:
  - port: 5432
    targetPort: pg
