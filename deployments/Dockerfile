FROM python:3.12-slim
COPY pyproject.toml README.md LICENSE /src/
COPY tokenmill /src/tokenmill
RUN pip install --no-cache-dir '/src[dask]'
ENV PREFECT_SERVER_ANALYTICS_ENABLED=false DO_NOT_TRACK=1
