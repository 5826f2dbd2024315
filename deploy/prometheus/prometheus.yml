global:
  # With --prometheus, the loop needs four scrapes to act on a breach.
  scrape_interval: 2s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: ticktrim
    static_configs:
      - targets: ["ticktrim:9464"]
