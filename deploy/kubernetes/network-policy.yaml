# Ticks need a client certificate. Metrics do not, so only the namespace `monitoring` may read them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ticktrim
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: ticktrim}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: grpc}]
    - ports: [{port: metrics}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
