# Your own cluster: write .env as docs/deployment.md shows, then `docker compose up --detach --wait`.
# A generated cluster, with no .env: `docker compose up demo`.
#
# No secret has a default. Each service refuses to start without the ones it needs; `${NAME:?}` is not used here
# because Compose would then demand them for the demo too.
name: koordui

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-settings: &settings
  DATABASE_URL: postgres://koordui@postgres:5432/koordui
  PGPASSWORD: ${POSTGRES_PASSWORD:-}
  REDIS_URL: redis://:${REDIS_PASSWORD:-}@redis:6379/0
  KOORDUI_SECRET_KEY: ${KOORDUI_SECRET_KEY:-}
  KOORDUI_KUBECONFIG: /etc/koordui/kubeconfig
  KOORDUI_DATA_DIR: /tmp/koordui
  HOME: /tmp

x-koordui: &koordui
  <<: *confined
  build: .
  init: true
  # The kubeconfig's owner, since that file is for its owner alone.
  user: ${KUBECONFIG_OWNER:-10001:10001}
  restart: unless-stopped
  tmpfs: [/tmp]
  environment: *settings
  # For any other setting, such as KOORDUI_URL.
  env_file: [{path: .env, required: false}]
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-kubeconfig: &kubeconfig
  - type: bind
    source: ${KUBECONFIG_FILE:-./kubeconfig}
    target: /etc/koordui/kubeconfig
    read_only: true
    bind: {create_host_path: false}

x-health: &health
  interval: 15s
  timeout: 10s
  start_period: 60s

services:
  migrate:
    <<: *koordui
    command: [koordui, migrate]
    restart: "no"
    volumes: *kubeconfig
    depends_on:
      postgres: {condition: service_healthy}

  web:
    <<: *koordui
    command: [koordui, run, web, --listen, "0.0.0.0:8000"]
    ports: ["${WEB_ADDRESS:-127.0.0.1:8000}:8000"]
    healthcheck: {<<: *health, test: [CMD, koordui, health, web, --listen, "0.0.0.0:8000"]}

  watcher:
    <<: *koordui
    command: [koordui, run, watcher]
    volumes: *kubeconfig
    healthcheck: {<<: *health, test: [CMD, koordui, health, watcher]}

  compute:
    <<: *koordui
    command: [koordui, run, compute]
    healthcheck: {<<: *health, test: [CMD, koordui, health, compute]}

  apply:
    <<: *koordui
    command: [koordui, run, apply]
    volumes: *kubeconfig
    healthcheck: {<<: *health, test: [CMD, koordui, health, apply]}

  control:
    <<: *koordui
    command: [koordui, run, control]
    volumes: *kubeconfig
    healthcheck: {<<: *health, test: [CMD, koordui, health, control]}

  beat:
    <<: *koordui
    command: [koordui, run, beat]
    healthcheck: {<<: *health, test: [CMD, koordui, health, beat]}

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: koordui
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-}
    command: [postgres, -c, max_connections=200]
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      # Over TCP, because the server that runs during the first set-up listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, koordui]
      interval: 3s
      retries: 20

  redis:
    <<: *confined
    image: redis:7
    user: redis
    restart: unless-stopped
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:-}
    command:
      - sh
      - -c
      - exec redis-server --port 6379 --save "" --requirepass "$${REDISCLI_AUTH:?Set REDIS_PASSWORD in .env}"
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 3s
      retries: 20

  demo:
    <<: *confined
    profiles: [demo]
    build: .
    init: true
    command: [koordui, demo, --listen, "0.0.0.0:8000", --data-dir, /data/demo]
    environment:
      KOORDUI_ADMIN_PASSWORD: ${KOORDUI_ADMIN_PASSWORD:-}
    ports: ["${WEB_ADDRESS:-127.0.0.1:8000}:8000"]
    tmpfs: [/tmp]
    volumes: [demo:/data]
    stop_grace_period: 30s
    healthcheck: {<<: *health, start_period: 5m, test: [CMD, koordui, health, web]}

volumes:
  database:
  demo:
