# Three replicas on an external etcd. It needs a Secret peer-apiserver-etcd in
# peer-system with the keys servers (URLs, separated by commas), ca.crt, tls.crt and tls.key.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
- disruption-budget.yaml
patches:
- path: deployment.yaml
- patch: |-
    $patch: delete
    apiVersion: v1
    kind: PersistentVolumeClaim
    metadata: {name: peer-apiserver, namespace: peer-system}
- target: {kind: Deployment, name: peer-apiserver}
  patch: |-
    - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--etcd-servers=$(ETCD_SERVERS)"}
    - {op: add, path: /spec/template/spec/containers/0/args/-, value: --etcd-cafile=/etc/peer-apiserver/etcd/ca.crt}
    - {op: add, path: /spec/template/spec/containers/0/args/-, value: --etcd-certfile=/etc/peer-apiserver/etcd/tls.crt}
    - {op: add, path: /spec/template/spec/containers/0/args/-, value: --etcd-keyfile=/etc/peer-apiserver/etcd/tls.key}
    # Time for the Service to stop sending to a replica that is leaving.
    - {op: add, path: /spec/template/spec/containers/0/args/-, value: --shutdown-delay-duration=5s}
