apiVersion: apps/v1
kind: Deployment
metadata:
  name: peer-apiserver
  namespace: peer-system
spec:
  replicas: 1
  # Two servers cannot share the embedded etcd.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: peer-apiserver
  template:
    metadata:
      labels:
        app.kubernetes.io/name: peer-apiserver
    spec:
      serviceAccountName: peer-apiserver
      # While the APIService is down, no namespace in the cluster can finish deleting.
      priorityClassName: system-cluster-critical
      nodeSelector:
        kubernetes.io/os: linux
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: server
        image: localhost/peer-apiserver
        imagePullPolicy: IfNotPresent
        # Components append to this list, where a later flag overrides an earlier one.
        args:
        - --data-dir=/var/lib/peer-apiserver
        - --advertise-address=$(POD_IP)
        - --secure-port=8443
        - --ca-secret=peer-system/peer-apiserver-ca
        - --inject-ca-bundle
        env:
        - name: POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        ports:
        - name: https
          containerPort: 8443
        startupProbe:
          httpGet: {scheme: HTTPS, port: https, path: /livez}
          periodSeconds: 2
          failureThreshold: 150
        livenessProbe:
          # A restart does not cure an etcd that is away.
          httpGet: {scheme: HTTPS, port: https, path: "/livez?exclude=etcd"}
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          httpGet: {scheme: HTTPS, port: https, path: /readyz}
          periodSeconds: 2
          timeoutSeconds: 5
        resources:
          requests:
            cpu: 100m
            memory: 256Mi
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
        volumeMounts:
        - name: data
          mountPath: /var/lib/peer-apiserver
      volumes:
      - name: data
        persistentVolumeClaim:
          claimName: peer-apiserver
