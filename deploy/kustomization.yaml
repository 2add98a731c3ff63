# kubectl apply --kustomize deploy, once the secrets of docs/deployment.md exist.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - kubernetes/replicas.yaml
  - kubernetes/autoscaler.yaml
  - kubernetes/haproxy.yaml
  - kubernetes/valkey.yaml

images:
  - name: rwkv7
    newName: rwkv7 # where you have pushed the Dockerfile's gpu target
    newTag: 0.1.0

configMapGenerator:
  - name: rwkv7
    literals:
      - RWKV7_MODEL=1.5b
      - RWKV7_STATE_STORE=s3://your-bucket/states
      - RWKV7_MAX_BATCH=256 # the autoscaler's targets follow from this
      - RWKV7_SHUTDOWN_GRACE=30s
  - name: rwkv7-haproxy
    files: [haproxy.cfg]
  - name: rwkv7-valkey
    files: [valkey.conf]
