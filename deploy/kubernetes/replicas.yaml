apiVersion: apps/v1
kind: Deployment
metadata:
  name: rwkv7-replicas
spec:
  selector:
    matchLabels: { app: rwkv7, role: replica }
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } # an update needs no spare GPU
  progressDeadlineSeconds: 2400
  template:
    metadata:
      labels: { app: rwkv7, role: replica }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      enableServiceLinks: false # or the service rwkv7 would set RWKV7_PORT
      automountServiceAccountToken: false
      # 10 s to leave DNS, 30 for streams to finish, up to 120 to write states, and some to spare.
      terminationGracePeriodSeconds: 180
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000 }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: rwkv7
          image: rwkv7
          ports:
            - { name: http, containerPort: 8000 }
          envFrom:
            - configMapRef: { name: rwkv7 }
            - secretRef: { name: rwkv7-s3, optional: true } # a workload identity needs none
          env:
            - { name: RWKV7_DEVICE, value: cuda } # without its GPU, a replica fails to start
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: { name: rwkv7-valkey, key: password }
            - { name: RWKV7_SESSION_STORE, value: "redis://:$(VALKEY_PASSWORD)@rwkv7-valkey" }
            - { name: RWKV7_API_KEYS, value: /etc/rwkv7/keys }
          resources:
            requests: { cpu: "4", memory: 24Gi }
            limits: { nvidia.com/gpu: 1 }
          # Up to half an hour to download the model and compile kernels.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          # /health says nothing of Valkey or S3, so their outages restart no replica.
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # The server restarts its own engine, which can take minutes, and exits if that does not help. /health fails
          # meanwhile, so this probe asks only whether the server answers.
          livenessProbe:
            httpGet: { path: /metrics, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              sleep: { seconds: 10 }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: keys, mountPath: /etc/rwkv7, readOnly: true }
      volumes:
        - { name: data, emptyDir: {} } # the model and compiled kernels; no session lives here
        - { name: keys, secret: { secretName: rwkv7-keys } }
---
# Without an address of its own, this name lists the ready replicas for HAProxy.
apiVersion: v1
kind: Service
metadata:
  name: rwkv7-replicas
spec:
  clusterIP: None
  selector: { app: rwkv7, role: replica }
  ports:
    - { name: http, port: 8000 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rwkv7-replicas
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: rwkv7, role: replica }
