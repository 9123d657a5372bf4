# Ray, MLflow, PostgreSQL and S3 on one machine. docs/cluster.md shows how to generate the secrets and submit a sweep.
name: slimsweep

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?}
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

services:
  # One container, so that trials pause during latency measurements on the same cores.
  ray:
    image: slimsweep
    pull_policy: never # The mlflow service builds it.
    command: ray start --head --block --port=6379 --dashboard-host=0.0.0.0
    gpus: all # Remove this line on a machine without a GPU.
    shm_size: 8gb # Data loader processes pass batches through shared memory.
    ulimits:
      nofile: {soft: 65536, hard: 65536} # Ray opens connections to every worker process.
    environment:
      <<: *keys
      RAY_AUTH_MODE: token
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?}
    ports: ["127.0.0.1:8265:8265"]
    depends_on: [mlflow]

  mlflow:
    image: slimsweep
    build: {context: .., dockerfile: infra/Dockerfile}
    command: >
      mlflow server --host 0.0.0.0 --port 5000 --workers 2
      --allowed-hosts mlflow:5000,127.0.0.1:5000,localhost:5000
      --backend-store-uri postgresql+psycopg2://mlflow@postgres/mlflow
      --artifacts-destination s3://slimsweep/mlflow
    environment:
      <<: *keys
      PGPASSWORD: ${POSTGRES_PASSWORD:?}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      s3: {condition: service_started}

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1, -U, mlflow], interval: 2s, retries: 30}
    volumes: ["postgres:/var/lib/postgresql/data"]

  s3:
    image: chrislusf/seaweedfs:4.18
    command: server -dir=/data -ip=s3 -ip.bind=0.0.0.0 -s3 -master.telemetry=false -volume.max=0
    environment: *keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]

volumes:
  postgres:
  s3:
