# docker compose -f docker-compose.yml -f deploy/compose.sentinel.yml up --build
# Adds a replica and three Sentinels. docs/redis.md says what a failover can lose.
x-redis: &redis
  image: redis:7.4-alpine
  restart: unless-stopped
  # Each notes in this file which server is the primary now, so it is written only once.
  command:
    - sh
    - -c
    - >-
      [ -f redis.conf ] || echo "$$CONFIG" > redis.conf;
      exec docker-entrypoint.sh redis-server ./redis.conf $$OPTIONS

x-data-options: &data-options --appendonly yes --appendfsync everysec --maxmemory-policy noeviction

x-sentinel: &sentinel
  <<: *redis
  environment:
    OPTIONS: --sentinel
    CONFIG: |
      sentinel monitor specfleet 172.29.79.10 6379 2
      sentinel down-after-milliseconds specfleet 3000
      sentinel failover-timeout specfleet 10000
  depends_on:
    redis:
      condition: service_healthy
  healthcheck:
    test: [CMD-SHELL, redis-cli -p 26379 ping | grep -q PONG]
    interval: 2s
    retries: 15

x-role: &role
  environment:
    SPECFLEET_REDIS_URL: redis+sentinel://sentinel-1:26379,sentinel-2:26379,sentinel-3:26379/specfleet
  depends_on:
    sentinel-1:
      condition: service_healthy

services:
  redis:
    <<: *redis
    environment:
      OPTIONS: *data-options
      CONFIG: ""
    networks:
      default:
        ipv4_address: 172.29.79.10

  redis-replica:
    <<: *redis
    environment:
      OPTIONS: *data-options
      CONFIG: replicaof 172.29.79.10 6379
    volumes:
      - redis-replica:/data
    networks:
      default:
        ipv4_address: 172.29.79.11

  sentinel-1:
    <<: *sentinel
    volumes:
      - sentinel-1:/data
    networks:
      default:
        ipv4_address: 172.29.79.21

  sentinel-2:
    <<: *sentinel
    volumes:
      - sentinel-2:/data
    networks:
      default:
        ipv4_address: 172.29.79.22

  sentinel-3:
    <<: *sentinel
    volumes:
      - sentinel-3:/data
    networks:
      default:
        ipv4_address: 172.29.79.23

  gateway: *role
  orchestrator: *role
  draft: *role
  target: *role

# Fixed addresses, because a stopped container's name no longer resolves, which stalls a Sentinel.
networks:
  default:
    ipam:
      config:
        - subnet: 172.29.79.0/24
          ip_range: 172.29.79.128/25
          gateway: 172.29.79.1

volumes:
  redis-replica:
  sentinel-1:
  sentinel-2:
  sentinel-3:
