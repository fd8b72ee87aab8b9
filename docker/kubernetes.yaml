# Push the image where your cluster can pull it, name it below, and create the tokens first:
#
#   kubectl create secret generic nccl-tuner \
#     --from-literal=TUNER_TOKEN=$(openssl rand -hex 24) --from-literal=TUNER_ADMIN_TOKEN=$(openssl rand -hex 24)
#
# For more than one replica, add TUNER_DB=postgresql://… to that secret and remove the volume.
apiVersion: v1
kind: Service
metadata:
  name: nccl-tuner
spec:
  selector: {app: nccl-tuner}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nccl-tuner
spec:
  serviceName: nccl-tuner
  replicas: 1 # With SQLite, a second replica would have its own file, and give other answers to the same key.
  selector:
    matchLabels: {app: nccl-tuner}
  template:
    metadata:
      labels: {app: nccl-tuner}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # A service named `tuner` would set TUNER_PORT.
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tuner
          image: nccl-tuner:0.2.0
          envFrom:
            - secretRef: {name: nccl-tuner}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          livenessProbe: # A restart would not bring back a database that is away.
            tcpSocket: {port: http}
            initialDelaySeconds: 20
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce] # Block storage: SQLite is not safe on a network file system.
        resources:
          requests: {storage: 100Gi} # About 4 GB for each job that runs all the time.
