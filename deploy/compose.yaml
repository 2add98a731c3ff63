# A replica for each GPU of one machine, at http://127.0.0.1:8000.
#
#   export RWKV7_API_KEY=$(openssl rand -hex 24) VALKEY_PASSWORD=$(openssl rand -hex 24)
#   docker compose --file deploy/compose.yaml up --build
#
# Keep the key: its sessions belong to it.
name: rwkv7

x-replica: &replica
  build: { context: .., target: gpu }
  environment:
    RWKV7_MODEL: ${RWKV7_MODEL:-1.5b}
    RWKV7_DEVICE: cuda # without its GPU, a replica fails to start
    RWKV7_API_KEY: ${RWKV7_API_KEY:?choose a key for clients}
    RWKV7_SESSION_STORE: redis://:${VALKEY_PASSWORD:?choose one of letters and digits}@valkey
    RWKV7_STATE_STORE: /data/states
    RWKV7_DISK_CACHE: ${RWKV7_DISK_CACHE:-32GiB}
    RWKV7_SHUTDOWN_GRACE: 30s
  volumes: [data:/data] # shared: the model, compiled kernels and state files
  networks: { default: { aliases: [replicas] } }
  depends_on: [valkey]
  read_only: true
  restart: unless-stopped
  stop_grace_period: 170s # streams finish, and then states are written

services:
  gpu0:
    <<: *replica
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }] } } }
  gpu1:
    <<: *replica
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }] } } }

  haproxy:
    image: haproxy:2.6
    environment: { REPLICAS: replicas }
    volumes: [./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro]
    ports: ["127.0.0.1:8000:8000"]
    restart: unless-stopped
    stop_grace_period: 40s

  valkey:
    image: valkey/valkey:9
    command: [valkey-server, /etc/valkey.conf, --requirepass, "${VALKEY_PASSWORD}"]
    volumes: [turns:/data, ./valkey.conf:/etc/valkey.conf:ro]
    restart: unless-stopped

volumes:
  data:
  turns: # every conversation
