# The server fills this in. It is made here because RBAC cannot limit a create to one name.
apiVersion: v1
kind: Secret
metadata:
  name: peer-apiserver-ca
  namespace: peer-system
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: peer-apiserver
  namespace: peer-system
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      # etcd's quota of 2 GiB, and room to defragment or back it up.
      storage: 5Gi
