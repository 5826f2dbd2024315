# Headless: clients reach the pods directly, with no proxy on the tick's path, and can fail over by name.
apiVersion: v1
kind: Service
metadata:
  name: ticktrim
  labels: {app.kubernetes.io/name: ticktrim}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: ticktrim}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
