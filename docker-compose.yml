# The whole system on one machine, fed by simulated viewers. See docs/deployment.md.
name: slatewise

x-slatewise: &slatewise
  build:
    context: .
    dockerfile: infra/Dockerfile
  init: true
  environment:
    SLATEWISE_DATA_DIR: /data
    SLATEWISE_KAFKA__BOOTSTRAP_SERVERS: kafka:19092
    SLATEWISE_STORE__URL: redis://redis:6379/0
    # Only within the containers' network, for Prometheus.
    SLATEWISE_HTTP__HOST: 0.0.0.0
    SLATEWISE_HTTP__PORT: "8080"
    SLATEWISE_LOGGING__FORMAT: json
    # Far shorter than the defaults, so that the demo shows new models being served.
    SLATEWISE_FEATURE_LOG__FLUSH_INTERVAL: 15s
    SLATEWISE_TRAINING__INTERVAL: 3m
    SLATEWISE_TRAINING__CANDIDATES__INTERVAL: 10m

x-service: &service
  <<: *slatewise
  restart: unless-stopped
  stop_grace_period: 30s
  volumes:
    - slatewise:/data
  depends_on:
    topics:
      condition: service_completed_successfully
    redis:
      condition: service_healthy
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8080/health/ready")
    interval: 10s
    timeout: 5s
    # The first start compiles the kernels.
    start_period: 5m

services:
  kafka:
    image: apache/kafka:4.1.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_LISTENERS: CONTAINERS://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: CONTAINERS://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTAINERS:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # A topic made on first use would have one partition and no compaction.
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
    ports:
      - 127.0.0.1:9092:9092
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 15s
      timeout: 20s
      start_period: 1m

  redis:
    image: redis:7.4-alpine
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --appendfsync, everysec, --maxmemory-policy, noeviction]
    ports:
      - 127.0.0.1:6379:6379
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 5s

  topics:
    <<: *slatewise
    command: [slatewise, topics]
    depends_on:
      kafka:
        condition: service_healthy

  worker:
    <<: *service
    command: [slatewise, worker]
    deploy:
      replicas: 2

  trainer:
    <<: *service
    command: [slatewise, trainer]

  demo:
    <<: *slatewise
    command: [python, infra/demo_producer.py, "--days=${DEMO_DAYS:-30}", "--speed=${DEMO_SPEED:-2000}"]
    depends_on:
      worker:
        condition: service_healthy

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./infra/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      # Anyone who reaches the port may look, and there is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/slatewise.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./infra/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./infra/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
    depends_on:
      - prometheus

volumes:
  kafka:
  redis:
  slatewise:
  prometheus:
