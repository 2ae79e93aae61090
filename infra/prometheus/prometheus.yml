global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files:
  - alerts.yml

# Compose's DNS answers a service's name with the address of each replica.
scrape_configs:
  - job_name: slatewise-worker
    dns_sd_configs:
      - { names: [worker], type: A, port: 8080, refresh_interval: 10s }
  - job_name: slatewise-trainer
    dns_sd_configs:
      - { names: [trainer], type: A, port: 8080, refresh_interval: 10s }
