apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ticktrim
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: ticktrim}
