global:
  scrape_interval: 5s

scrape_configs:
  - job_name: specfleet
    # Compose gives a service's name one address for each replica.
    dns_sd_configs:
      - names: [gateway, orchestrator, draft, target]
        type: A
        port: 9464
        refresh_interval: 10s
