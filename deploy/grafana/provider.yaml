apiVersion: 1
providers:
  - name: ticktrim
    type: file
    options:
      path: /etc/grafana/dashboards
