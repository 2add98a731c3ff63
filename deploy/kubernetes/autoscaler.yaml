# The cluster has to serve these two gauges as custom metrics of pods, as Prometheus with prometheus-adapter does.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: rwkv7-replicas
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: rwkv7-replicas }
  minReplicas: 2
  maxReplicas: 16 # haproxy.cfg has room for 64
  metrics:
    - type: Pods
      pods:
        metric: { name: rwkv7_requests_waiting }
        target: { type: AverageValue, averageValue: "16" }
    # A fleet that is just large enough has no queue. Without this second measure, it would shrink until it had one.
    - type: Pods
      pods:
        metric: { name: rwkv7_requests_running }
        target: { type: AverageValue, averageValue: "192" } # three quarters of RWKV7_MAX_BATCH
  behavior:
    # A replica takes minutes to start, and the queue stays long meanwhile.
    scaleUp:
      policies:
        - { type: Percent, value: 50, periodSeconds: 180 }
    # The sessions of a replica that goes have to be loaded by others.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - { type: Pods, value: 1, periodSeconds: 180 }
