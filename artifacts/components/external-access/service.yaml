# Machines prove who they are in the TLS handshake, so nothing on the way may end TLS.
apiVersion: v1
kind: Service
metadata:
  name: peer-apiserver-external
  namespace: peer-system
spec:
  type: LoadBalancer
  # This keeps each client's address, by which the server limits wrong guesses.
  externalTrafficPolicy: Local
  selector:
    app.kubernetes.io/name: peer-apiserver
  ports:
  - name: https
    port: 8443
    targetPort: https
