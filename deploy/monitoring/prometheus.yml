# prometheus --config.file deploy/monitoring/prometheus.yml, beside `ft_launcher --ft-metrics-port 9464`.
global:
  scrape_interval: 15s  # below --shutdown-timeout, so that a stop is seen
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: ft-supervisor
    static_configs:
      - targets: ["127.0.0.1:9464"]  # one for each node
