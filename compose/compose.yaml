# A whole federation on one private network, for a demonstration. See docs/deployment.md.
name: dppfl

x-dppfl: &dppfl
  image: dppfl:local
  pull_policy: never
  init: true
  cap_drop: [ALL]

# Each agent mounts its own folder of the volume, and sees no other party's key.
x-agent: &agent
  <<: *dppfl
  command: [agent, /agent, --metrics, "9100"]
  restart: on-failure
  depends_on:
    init: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9100/health')"]
    interval: 15s
    start_period: 60s

x-folder: &folder {type: volume, source: federation, target: /agent}

services:
  kafka:
    image: apache/kafka:4.1.1
    restart: unless-stopped
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data

  mosquitto:
    image: eclipse-mosquitto:2.0
    restart: unless-stopped
    volumes: ["./mosquitto.conf:/mosquitto/config/mosquitto.conf:ro"]

  init:
    <<: *dppfl
    build: {context: .., dockerfile: compose/Dockerfile}
    volumes: ["federation:/federation"]
    entrypoint: [sh, -c]
    command:
      - >-
        test -d /federation/operator ||
        dppfl init /federation --clients 3 --rounds 10 --allow-plain
        --bus kafka://kafka:9092 --mqtt mqtt://mosquitto:1883 --mqtt-clients 1

  operator:
    <<: *dppfl
    profiles: [operator]
    volumes: ["federation:/federation"]
    command: [status, /federation/operator]

  bridge:
    <<: *agent
    command: [bridge, /agent, --metrics, "9100"]
    volumes: [{<<: *folder, volume: {subpath: bridge}}]
  coordinator:
    <<: *agent
    volumes: [{<<: *folder, volume: {subpath: coordinator}}]
  committer:
    <<: *agent
    volumes: [{<<: *folder, volume: {subpath: committer}}]
  member-0:
    <<: *agent
    volumes: [{<<: *folder, volume: {subpath: member-0}}]
  member-1:
    <<: *agent
    volumes: [{<<: *folder, volume: {subpath: member-1}}]
  member-2:
    <<: *agent
    volumes: [{<<: *folder, volume: {subpath: member-2}}]
  client-0:
    <<: *agent
    volumes: [{<<: *folder, volume: {subpath: client-0}}]
  client-1:
    <<: *agent
    volumes: [{<<: *folder, volume: {subpath: client-1}}]
  client-2:
    <<: *agent
    volumes: [{<<: *folder, volume: {subpath: client-2}}]

networks:
  default: {internal: true}

volumes:
  federation:
  kafka:
