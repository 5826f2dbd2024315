# Replicas share nothing. It is a StatefulSet only so that each one's pin and decision log outlive its pod.
# Needs the claim ticktrim-bundles, with a bundle or a link at /current, and the secret ticktrim-tls.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ticktrim
spec:
  serviceName: ticktrim
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: ticktrim}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ticktrim}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: ticktrim}
      containers:
        - name: ticktrim
          image: ticktrim:0.1.0
          args:
            - serve
            - /bundles/current
            - --listen=0.0.0.0:50051
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --tls-client-ca=/tls/ca.crt
            - --health=0.0.0.0:50052 # the kubelet's probes cannot use TLS
            - --metrics=0.0.0.0:9464
            - --insecure-metrics
            - --max-state-mb=1024 # a swap needs it twice, inside the memory limit
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          # Whole cores, with requests equal to limits: the static CPU policy then gives them exclusively.
          # One serves; the other re-prunes and scores. A CPU here is a hyperthread, and a core may have two.
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          startupProbe: # the first start on a volume compiles the kernels
            grpc: {port: 50052}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 5
            timeoutSeconds: 2
          livenessProbe:
            grpc: {port: 50052}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: bundles, mountPath: /bundles, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: state, mountPath: /var/lib/ticktrim, subPath: state}
            - {name: state, mountPath: /var/cache/ticktrim, subPath: kernels}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: bundles
          persistentVolumeClaim: {claimName: ticktrim-bundles, readOnly: true}
        - name: tls
          secret: {secretName: ticktrim-tls}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
