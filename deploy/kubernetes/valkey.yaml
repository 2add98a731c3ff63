# One server on a durable volume. While it restarts, session requests get 503, and no acknowledged turn is lost.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rwkv7-valkey
spec:
  serviceName: rwkv7-valkey
  replicas: 1
  selector:
    matchLabels: { app: rwkv7, role: valkey }
  template:
    metadata:
      labels: { app: rwkv7, role: valkey }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 999, fsGroup: 999 }
      containers:
        - name: valkey
          image: valkey/valkey:9
          command: [valkey-server, /etc/valkey/valkey.conf]
          args: [--dir, /data, --maxmemory, 4gb, --requirepass, $(VALKEY_PASSWORD)]
          ports:
            - { name: valkey, containerPort: 6379 }
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: { name: rwkv7-valkey, key: password }
          resources:
            requests: { cpu: "1", memory: 8Gi }
          # No liveness probe: it could keep killing a server that is still reading its log.
          readinessProbe:
            tcpSocket: { port: valkey }
            periodSeconds: 2
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: turns, mountPath: /data }
            - { name: config, mountPath: /etc/valkey, readOnly: true }
      volumes:
        - { name: config, configMap: { name: rwkv7-valkey } }
  volumeClaimTemplates:
    - metadata: { name: turns }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 32Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: rwkv7-valkey
spec:
  clusterIP: None
  selector: { app: rwkv7, role: valkey }
  ports:
    - { name: valkey, port: 6379 }
