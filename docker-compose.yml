# The whole stack on one host. It starts only once .env holds its secrets: see docs/deploy.md.
name: tierwise

x-tierwise: &tierwise
  build: .
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 45s  # limits.drain_s, and time to store the last rows
  working_dir: /etc/tierwise
  # A folder, since a mounted file would not follow an editor that saves by renaming.
  volumes: ["./deploy/config:/etc/tierwise:ro"]
  # For whichever variables the configuration names in `key_env` and `webhooks`.
  env_file: [{path: .env, required: false}]
  environment:
    TIERWISE_API_KEY: ${TIERWISE_API_KEY:?set it in .env, as docs/deploy.md shows}
    TIERWISE_ADMIN_KEY: ${TIERWISE_ADMIN_KEY:?set it in .env, as docs/deploy.md shows}
    TIERWISE_DATABASE: postgresql://tierwise@postgres/tierwise
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env, as docs/deploy.md shows}
    TIERWISE_REDIS: redis://:${REDIS_PASSWORD:?set it in .env, as docs/deploy.md shows}@redis:6379/0
  networks: [default, storage]
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_started}

services:
  proxy:
    <<: *tierwise
    command: [serve, --host, 0.0.0.0, --workers, "${TIERWISE_WORKERS:-2}", --no-worker]
    ports: ["${TIERWISE_ADDRESS:-127.0.0.1}:8080:8080"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:8080/readyz")
      interval: 15s
      timeout: 5s
      start_period: 30s

  worker:
    <<: *tierwise
    command: [worker]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: tierwise
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env, as docs/deploy.md shows}
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [storage]
    healthcheck:
      # Over TCP, which the temporary server of the first start does not listen on.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, tierwise]
      interval: 5s
      start_period: 60s

  redis:
    image: redis:7.2
    restart: unless-stopped
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD:?set it in .env, as docs/deploy.md shows}
      - --save
      - ""
      - --maxmemory
      - 256mb
      - --maxmemory-policy
      - volatile-ttl
    networks: [storage]

  # Prometheus and Alertmanager have no login, so they stay on loopback.
  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    secrets: [tierwise_admin_key]
    ports: ["127.0.0.1:9090:9090"]

  alertmanager:
    image: prom/alertmanager:v0.28.1
    restart: unless-stopped
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
      - --web.external-url=http://localhost:9093
    volumes: ["./deploy/alertmanager:/etc/alertmanager:ro", "alertmanager:/alertmanager"]
    secrets: [page_url]
    ports: ["127.0.0.1:9093:9093"]

  grafana:
    image: grafana/grafana:12.3.1
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in .env, as docs/deploy.md shows}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/quality.json
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

# Compose copies these into /run/secrets, which it cannot do for a read-only container.
secrets:
  tierwise_admin_key: {environment: TIERWISE_ADMIN_KEY}
  page_url: {environment: TIERWISE_PAGE_URL}

x-required:
  - ${TIERWISE_PAGE_URL:?set it in .env to the Slack-compatible webhook that gets the alerts}

networks:
  default:
  storage: {internal: true}

volumes:
  postgres:
  prometheus:
  alertmanager:
  grafana:
