# An MLflow server with PostgreSQL and S3 storage. Keep the two secrets, since the volumes need them again.
#
#   export DATABASE_PASSWORD=$(openssl rand -hex 16) S3_SECRET=$(openssl rand -hex 16)
#   docker compose -f cluster/compose.yaml up -d
#
# MLflow asks for no password, so it listens on loopback. For a cluster, set MLFLOW_ADDRESS to a private address.

name: pretune-mlflow

x-s3: &s3
  AWS_ACCESS_KEY_ID: mlflow
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?Set S3_SECRET}

x-mlflow: &mlflow
  build:
    dockerfile_inline: |
      FROM python:3.11-slim-bookworm
      RUN pip install --no-cache-dir "mlflow>=3.18,<4" boto3 psycopg2-binary && useradd --create-home mlflow
      USER mlflow
      WORKDIR /home/mlflow
  environment:
    <<: *s3
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_DEFAULT_REGION: us-east-1
    PGPASSWORD: ${DATABASE_PASSWORD:?Set DATABASE_PASSWORD}
    MLFLOW_DISABLE_TELEMETRY: "true"
    MLFLOW_MODEL_CATALOG_URI: ""
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"

services:
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?Set DATABASE_PASSWORD}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, mlflow]
      interval: 2s
      retries: 30

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: [server, -s3, -dir=/data, -ip.bind=0.0.0.0, -volume.max=0, -master.volumeSizeLimitMB=1024]
    environment: *s3
    volumes: ["artifacts:/data"]

  bucket:
    <<: *mlflow
    restart: on-failure:30
    depends_on: [s3]
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if not s3.list_buckets().get("Buckets"):
            s3.create_bucket(Bucket="mlflow")

  mlflow:
    <<: *mlflow
    restart: unless-stopped
    depends_on:
      database: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}
    # Clients send artifacts through this server, so they need no keys, and it alone has a port.
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --backend-store-uri=postgresql+psycopg2://mlflow@database/mlflow
      - --artifacts-destination=s3://mlflow
      - --allowed-hosts=localhost:*,127.0.0.1:*,${MLFLOW_ADDRESS:-127.0.0.1}:5000
      # Without this, the pages at a private address are refused their own server's runs.
      - --cors-allowed-origins=http://${MLFLOW_ADDRESS:-127.0.0.1}:5000
    ports: ["${MLFLOW_ADDRESS:-127.0.0.1}:5000:5000"]

volumes:
  database:
  artifacts:
