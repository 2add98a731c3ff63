apiVersion: apps/v1
kind: Deployment
metadata:
  name: rwkv7-haproxy
spec:
  replicas: 2
  selector:
    matchLabels: { app: rwkv7, role: haproxy }
  template:
    metadata:
      labels: { app: rwkv7, role: haproxy }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120 # the image's stop signal lets streams finish
      securityContext: { runAsNonRoot: true, runAsUser: 99 }
      containers:
        - name: haproxy
          image: haproxy:2.6
          ports:
            - { name: http, containerPort: 8000 }
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            # In full, because HAProxy uses no search domains.
            - { name: REPLICAS, value: "rwkv7-replicas.$(NAMESPACE).svc.cluster.local" }
          resources:
            requests: { cpu: "1", memory: 512Mi }
          readinessProbe:
            tcpSocket: { port: http }
            initialDelaySeconds: 3 # for it to find the replicas
          lifecycle:
            preStop:
              sleep: { seconds: 10 }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /usr/local/etc/haproxy, readOnly: true }
      volumes:
        - { name: config, configMap: { name: rwkv7-haproxy } }
---
# Clients, or an ingress, use this one.
apiVersion: v1
kind: Service
metadata:
  name: rwkv7
spec:
  selector: { app: rwkv7, role: haproxy }
  sessionAffinity: ClientIP # two HAProxy processes may number the replicas differently
  ports:
    - { name: http, port: 8000 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rwkv7-haproxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: rwkv7, role: haproxy }
