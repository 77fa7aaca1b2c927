# docker compose up --build --scale draft=2 --scale target=2
name: specfleet

x-role: &role
  build:
    context: .
    dockerfile: deploy/Dockerfile
  init: true
  restart: on-failure:5
  depends_on:
    redis:
      condition: service_healthy
  volumes:
    - models:/models
  environment:
    SPECFLEET_REDIS_URL: redis://redis:6379
    OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
    # With no value here, these come from your shell or an .env file.
    SPECFLEET_TARGET_MODEL_NAME:
    SPECFLEET_DRAFT_MODEL_NAME:
    SPECFLEET_TARGET_KV_CACHE_GB:
    SPECFLEET_TARGET_THREADS:
    SPECFLEET_DRAFT_THREADS:
    SPECFLEET_LOG_FORMAT:
    HF_TOKEN:

services:
  redis:
    image: redis:7.4-alpine
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    restart: unless-stopped
    ports:
      - 127.0.0.1:6379:6379
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 15

  jaeger:
    image: jaegertracing/jaeger:2.15.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:16686:16686

  orchestrator:
    <<: *role
    command: [orchestrator]

  draft:
    <<: *role
    command: [draft]

  target:
    <<: *role
    command: [target]

volumes:
  models:
  redis:
