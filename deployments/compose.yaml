# Prefect's server and worker, a Dask cluster and S3 on one host. See docs/unattended.md.
# This file is validated with `docker compose config`. It has not been run.
#
#   export AWS_ACCESS_KEY_ID=... AWS_SECRET_ACCESS_KEY=...
#   docker compose -f deployments/compose.yaml up --build
name: tokenmill

x-credentials: &credentials
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose a key id for the S3 service}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose a secret for the S3 service}

x-tokenmill: &tokenmill
  build: {context: .., dockerfile: deployments/Dockerfile}
  restart: unless-stopped
  environment:
    <<: *credentials
    AWS_ENDPOINT_URL: http://s3:8333
    HF_TOKEN: ${HF_TOKEN:-}
    PREFECT_API_URL: http://server:4200/api
    TOKENMILL_RECIPE: /deployments/recipe.yaml
  volumes: [".:/deployments:ro"]

services:
  server:
    <<: *tokenmill
    command: prefect server start --host 0.0.0.0
    environment: {PREFECT_SERVER_UI_API_URL: "http://127.0.0.1:4200/api"}
    ports: ["127.0.0.1:4200:4200"]
    volumes: ["prefect:/root/.prefect"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 30

  deploy:
    <<: *tokenmill
    restart: on-failure
    command:
      - sh
      - -c
      - >-
        python -c "import s3fs; s3fs.S3FileSystem().makedirs('tokenmill', exist_ok=True)" &&
        prefect work-pool create tokenmill --type process --overwrite &&
        prefect --no-prompt deploy --prefect-file /deployments/prefect.yaml --name nightly
        --param dask=tcp://dask-scheduler:8786
    depends_on:
      server: {condition: service_healthy}
      s3: {condition: service_started}

  worker:
    <<: *tokenmill
    command: prefect worker start --pool tokenmill
    depends_on:
      deploy: {condition: service_completed_successfully}

  dask-scheduler:
    <<: *tokenmill
    command: dask scheduler --no-dashboard

  dask-worker:
    <<: *tokenmill
    command: dask worker tcp://dask-scheduler:8786 --no-dashboard
    deploy: {replicas: 2}
    depends_on: [dask-scheduler]

  s3:
    image: chrislusf/seaweedfs:4.18
    command: server -dir=/data -s3 -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0
    restart: unless-stopped
    environment: *credentials
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]

volumes:
  prefect:
  s3:
