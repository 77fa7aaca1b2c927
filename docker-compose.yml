# docker compose up --build --scale draft=3 --scale target=2
# --profile metrics adds Prometheus and Grafana.
name: specfleet

x-environment: &environment
  SPECFLEET_REDIS_URL: redis://redis:6379
  SPECFLEET_METRICS_HOST: 0.0.0.0
  SPECFLEET_METRICS_PORT: "9464"
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
  # With no value here, these come from your shell or an .env file.
  SPECFLEET_TARGET_MODEL_NAME:
  SPECFLEET_DRAFT_MODEL_NAME: # targets read it too, since they run a head
  SPECFLEET_TARGET_KV_CACHE_GB:
  SPECFLEET_TARGET_KV_CACHE_FRACTION:
  SPECFLEET_DRAFT_KV_CACHE_FRACTION:
  SPECFLEET_TARGET_THREADS:
  SPECFLEET_DRAFT_THREADS:
  SPECFLEET_LOG_FORMAT:
  OTEL_TRACES_SAMPLER:
  OTEL_TRACES_SAMPLER_ARG:
  HF_TOKEN:

x-role: &role
  build:
    context: .
    dockerfile: deploy/Dockerfile
  init: true
  restart: unless-stopped
  stop_grace_period: 30s # drain_s, and ten more
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    redis:
      condition: service_healthy
  volumes:
    - models:/models
  environment: *environment
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request as web; web.urlopen("http://127.0.0.1:9464/ready")
    interval: 10s
    timeout: 8s
    start_period: 1h # the first start downloads the models

services:
  redis:
    image: redis:7.4-alpine
    command: redis-server --appendonly yes --appendfsync everysec --maxmemory-policy noeviction
    restart: unless-stopped
    ports:
      - 127.0.0.1:6379:6379
    volumes:
      - redis:/data
    healthcheck:
      # It answers with an error, and exit code 0, while it loads its log.
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      retries: 15
      start_period: 5m

  jaeger:
    image: jaegertracing/jaeger:2.15.0
    command: [--config, /etc/jaeger.yml]
    restart: unless-stopped
    mem_limit: 1g
    environment:
      GOMEMLIMIT: 800MiB
    volumes:
      - ./deploy/jaeger.yml:/etc/jaeger.yml:ro
    ports:
      - 127.0.0.1:16686:16686
      - 127.0.0.1:4318:4318 # for your own program's spans

  gateway:
    <<: *role
    command: [gateway, --host, 0.0.0.0]
    environment:
      <<: *environment
      SPECFLEET_API_KEY:
      SPECFLEET_GATEWAY_API_KEYS:
      SPECFLEET_GATEWAY_CORS_ORIGINS:
    ports:
      - 127.0.0.1:8000:8000

  orchestrator:
    <<: *role
    command: [orchestrator]

  draft:
    <<: *role
    command: [draft, --stand-by] # with no model to run, it idles rather than restart for ever

  target:
    <<: *role
    command: [target]

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [metrics]
    restart: unless-stopped
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [metrics]
    restart: unless-stopped
    ports:
      - 127.0.0.1:3000:3000
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/specfleet.json
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/specfleet.yml:ro
      - ./deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/specfleet.yml:ro
      - ./deploy/grafana/dashboard.json:/dashboards/specfleet.json:ro

volumes:
  models:
  prometheus:
  redis:
