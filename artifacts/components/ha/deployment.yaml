apiVersion: apps/v1
kind: Deployment
metadata:
  name: peer-apiserver
  namespace: peer-system
spec:
  replicas: 3
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    spec:
      topologySpreadConstraints:
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: peer-apiserver
      containers:
      - name: server
        env:
        - name: ETCD_SERVERS
          valueFrom:
            secretKeyRef: {name: peer-apiserver-etcd, key: servers}
        volumeMounts:
        - name: etcd
          mountPath: /etc/peer-apiserver/etcd
          readOnly: true
      volumes:
      - name: data
        persistentVolumeClaim: null
        emptyDir: {}
      - name: etcd
        secret:
          secretName: peer-apiserver-etcd
