# One server, the Prometheus that drives its loop, and Grafana. Every port is published on loopback only.
#   BUNDLES=/srv/bundles GRAFANA_PASSWORD=... docker compose -f deploy/compose.yaml up --build
name: ticktrim

services:
  ticktrim:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: ticktrim:0.1.0
    command:
      - serve
      - /bundles/${BUNDLE:-current}
      - --listen=0.0.0.0:50051
      - --metrics=0.0.0.0:9464
      - --insecure # it must listen on the container's own address to be published at all
      - --prometheus=http://prometheus:9090
    ports:
      - 127.0.0.1:50051:50051
    volumes:
      # The folder above the bundle: a mount of the bundle itself would never show its replacement.
      - ${BUNDLES:?set BUNDLES to the absolute path of the folder that holds the bundle}:/bundles:ro
      - state:/var/lib/ticktrim
      - kernels:/var/cache/ticktrim
    networks: [serving]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    networks: [serving, viewing]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for the admin user of Grafana}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/ticktrim.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/ticktrim.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/ticktrim.json:ro
    networks: [viewing]
    restart: unless-stopped

networks:
  serving:
  viewing:

volumes:
  state:
  kernels:
  prometheus:
