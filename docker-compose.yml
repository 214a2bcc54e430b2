# RabbitMQ, Redis, the example workers and the gateway, for one machine. Every port is on loopback.
# From the host: export REACH_STORE_URL=redis://localhost:6379/0
name: reach-mq

services:
  rabbitmq:
    image: rabbitmq:4.3-management
    hostname: rabbitmq # the data folder is named after it
    user: rabbitmq # a health check run as root could create a cookie that the server cannot read
    restart: unless-stopped
    stop_grace_period: 60s
    ports:
      - 127.0.0.1:5672:5672
      - 127.0.0.1:15672:15672
    volumes:
      - rabbitmq:/var/lib/rabbitmq
      - ./broker_config/rabbitmq.conf:/etc/rabbitmq/rabbitmq.conf:ro
      - ./broker_config/compose.conf:/etc/rabbitmq/conf.d/20-compose.conf:ro
      - ./broker_config/enabled_plugins:/etc/rabbitmq/enabled_plugins:ro
      - ./broker_config/definitions.json:/etc/rabbitmq/definitions.json:ro
    healthcheck:
      test: [CMD, rabbitmq-diagnostics, --quiet, check_port_listener, "5672"]
      interval: 10s
      timeout: 10s
      retries: 5
      start_period: 60s

  redis:
    image: redis:8
    # An evicted or forgotten record lets a finished task run again.
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    restart: unless-stopped
    ports:
      - 127.0.0.1:6379:6379
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 5s
      timeout: 5s
      retries: 10

  # STORE_URL=postgresql://reach:reach@postgres:5432/reach docker compose --profile postgres up
  postgres:
    profiles: [postgres]
    image: postgres:18
    environment:
      POSTGRES_USER: reach
      POSTGRES_PASSWORD: reach
      POSTGRES_DB: reach
    restart: unless-stopped
    ports:
      - 127.0.0.1:5432:5432
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      # Over TCP, because the server that creates the database listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, reach]
      interval: 5s
      timeout: 5s
      retries: 10

  workers:
    build: .
    command: [reach, worker, workers.text, workers.faq, --health-port, "8081"]
    environment:
      REACH_URL: amqp://guest:guest@rabbitmq:5672/
      REACH_STORE_URL: ${STORE_URL:-redis://redis:6379/0}
    init: true
    restart: unless-stopped
    stop_grace_period: 45s # longer than `reach worker --grace`
    depends_on:
      rabbitmq: { condition: service_healthy }
      redis: { condition: service_healthy }
      postgres: { condition: service_healthy, required: false }
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8081/readyz')"]
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 20s

  # It listens beyond its container's loopback, so it needs a token, and a default one would be no secret:
  # REACH_API_TOKEN=$(openssl rand -hex 32) docker compose --profile gateway up
  gateway:
    profiles: [gateway]
    build: .
    command: [reach, serve, --host, 0.0.0.0, --port, "8080", --underscores]
    environment:
      REACH_URL: amqp://guest:guest@rabbitmq:5672/
      REACH_STORE_URL: ${STORE_URL:-redis://redis:6379/0}
      REACH_BROKER_UI_URL: http://localhost:15672
      REACH_API_TOKEN: ${REACH_API_TOKEN:-}
      REACH_OUTBOUND_ALLOW: ${REACH_OUTBOUND_ALLOW:-}
      REACH_WEBHOOK_SECRET: ${REACH_WEBHOOK_SECRET:-}
    init: true
    restart: unless-stopped
    stop_grace_period: 45s
    ports:
      - 127.0.0.1:8080:8080
    depends_on:
      rabbitmq: { condition: service_healthy }
      redis: { condition: service_healthy }
      postgres: { condition: service_healthy, required: false }
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz')"]
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 20s

volumes:
  rabbitmq:
  redis:
  postgres:
