# PostgreSQL, the API and CPU workers. docs/deploying.md explains the variables and the profiles.
name: tapwise

x-environment: &environment
  TAPWISE_DATABASE_URL: postgresql://tapwise@postgres:5432/tapwise
  PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD to a secret of your own}
  TAPWISE_STORE_URL: ${STORE_URL:-/var/lib/tapwise/shared/store}
  TAPWISE_DATA_DIR: /var/lib/tapwise/data
  TAPWISE_LOCK_DIR: /var/lib/tapwise/shared/devices # every container sees the others' leases on a device
  TPU_ACCELERATOR_TYPE: ${TPU_ACCELERATOR_TYPE:-} # if empty, Tapwise counts the machine's chips
  TAPWISE_OTLP_ENDPOINT: ${OTLP_ENDPOINT:-}
  AWS_ENDPOINT_URL: ${S3_ENDPOINT:-http://s3:8333}
  AWS_REGION: ${S3_REGION:-us-east-1}
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:-}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:-}

x-api-environment: &api-environment
  <<: *environment
  TAPWISE_HOST: 0.0.0.0
  TAPWISE_PORT: "8000"
  TAPWISE_GRPC_PORT: "9000"
  TAPWISE_PREDICT_PREFIXES: ${PREDICT_PREFIXES:-}
  TAPWISE_KEEP_JOBS_DAYS: ${KEEP_JOBS_DAYS:-} # if empty, for ever
  TAPWISE_KEEP_EVENTS_DAYS: ${KEEP_EVENTS_DAYS:-}
  TAPWISE_KEEP_EXECUTABLES_DAYS: ${KEEP_EXECUTABLES_DAYS:-}
  TAPWISE_TOKEN: ${TAPWISE_TOKEN:?set TAPWISE_TOKEN to a secret of at least 16 characters}

x-tapwise: &tapwise
  image: tapwise:cpu
  pull_policy: build
  build:
    context: .
    args:
      EXTRAS: ${CPU_EXTRAS:-tpu,cuda-compile}
  user: "10001:10001"
  init: true
  restart: unless-stopped
  stop_grace_period: 40s # past the server's own 30 s of draining
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["shared:/var/lib/tapwise/shared"]
  depends_on:
    postgres: { condition: service_healthy }
    s3: { condition: service_healthy, required: false }

x-api: &api
  <<: *tapwise
  environment: *api-environment
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import httpx, os; httpx.get(f"http://127.0.0.1:{os.environ['TAPWISE_PORT']}/v2/health/ready", trust_env=False).raise_for_status()
    interval: 10s
    timeout: 10s
    start_period: 60s

x-worker: &worker
  <<: *tapwise
  environment: *environment
  healthcheck:
    test: [CMD, tapwise, worker, --health]
    interval: 30s
    timeout: 20s
    start_period: 60s

# A GPU server serves only what a worker compiled on the same model of card, so by default they share one.
x-gpu: &gpu
  profiles: [gpu]
  image: tapwise:cuda
  build: { context: ., args: { EXTRAS: "${GPU_EXTRAS:-cuda}" } }
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

x-tpu: &tpu
  image: tapwise:tpu
  build: { context: ., args: { EXTRAS: tpu } }
  privileged: true
  ulimits: { memlock: -1 }

services:
  postgres:
    image: postgres:18
    user: postgres
    restart: unless-stopped
    environment:
      POSTGRES_USER: tapwise
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD to a secret of your own}
    volumes: ["database:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tapwise]
      interval: 5s
      start_period: 30s

  api:
    <<: *api
    command: [tapwise, serve, --no-worker]
    ports: ["${API_ADDRESS:-127.0.0.1}:8000:8000", "${API_ADDRESS:-127.0.0.1}:9000:9000"]

  worker:
    <<: *worker
    command: [tapwise, worker]

  s3:
    profiles: [s3]
    image: chrislusf/seaweedfs:4.18
    user: seaweed
    restart: unless-stopped
    environment:
      AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:-}
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:-}
    # Without keys it would admit anyone. All but its S3 port stays on the container's loopback.
    entrypoint: [sh, -c]
    command:
      - >-
        : "$${AWS_ACCESS_KEY_ID:?set S3_ACCESS_KEY}" "$${AWS_SECRET_ACCESS_KEY:?set S3_SECRET_KEY}";
        exec weed server -dir=/data -ip=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=1024
        -volume.max=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0
    volumes: ["s3:/data"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 60s

  api-gpu:
    <<: [*gpu, *api]
    command: [tapwise, serve, --no-worker, --device, cuda]
    environment:
      <<: *api-environment
      CUDA_VISIBLE_DEVICES: ${API_GPU:-0}
      TAPWISE_DEVICES: ${API_DEVICES:-1}
      TAPWISE_DEVICE_MEMORY: ${API_DEVICE_MEMORY:-0.5} # the worker's jobs take from the rest
    ports: ["${API_ADDRESS:-127.0.0.1}:8001:8000", "${API_ADDRESS:-127.0.0.1}:9001:9000"]

  worker-gpu:
    <<: [*gpu, *worker]
    command: [tapwise, worker, --target, cuda]
    environment:
      <<: *environment
      CUDA_VISIBLE_DEVICES: ${WORKER_GPU:-${API_GPU:-0}}

  # A TPU has one owner. This one serves what `worker` compiles for it on the CPU.
  api-tpu:
    <<: [*tpu, *api]
    profiles: [tpu]
    command: [tapwise, serve, --no-worker, --device, tpu]
    ports: ["${API_ADDRESS:-127.0.0.1}:8002:8000", "${API_ADDRESS:-127.0.0.1}:9002:9000"]

  # In place of api-tpu, on a machine that trains.
  worker-tpu:
    <<: [*tpu, *worker]
    profiles: [tpu-training]
    command: [tapwise, worker, --target, tpu]

volumes:
  database:
  shared:
  s3:
