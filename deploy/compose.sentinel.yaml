# Three servers under three Sentinels, and their exporter. On one machine this is only a trial.
x-node: &node
  image: redis-semaphore
  user: "999"
  restart: unless-stopped
  stop_grace_period: 30s
  healthcheck:
    test: 'redis-cli -p "$${ADDRESS##*:}" role | grep -qx -e master -e connected -e sentinel'
    interval: 5s

x-shared: &shared
  REDISCLI_AUTH: ${PASSWORD:?}
  FIRST_PRIMARY: server-0:6379

services:
  server-0:
    <<: *node
    command: [start-node, server]
    environment: { <<: *shared, ADDRESS: "server-0:6379" }
    volumes: ["server-0:/data"]
  server-1:
    <<: *node
    command: [start-node, server]
    environment: { <<: *shared, ADDRESS: "server-1:6379" }
    volumes: ["server-1:/data"]
  server-2:
    <<: *node
    command: [start-node, server]
    environment: { <<: *shared, ADDRESS: "server-2:6379" }
    volumes: ["server-2:/data"]
  sentinel-0:
    <<: *node
    command: [start-node, sentinel]
    environment: { <<: *shared, ADDRESS: "sentinel-0:26379" }
    volumes: ["sentinel-0:/data"]
  sentinel-1:
    <<: *node
    command: [start-node, sentinel]
    environment: { <<: *shared, ADDRESS: "sentinel-1:26379" }
    volumes: ["sentinel-1:/data"]
  sentinel-2:
    <<: *node
    command: [start-node, sentinel]
    environment: { <<: *shared, ADDRESS: "sentinel-2:26379" }
    volumes: ["sentinel-2:/data"]
  exporter:
    image: redis-semaphore
    user: "999"
    restart: unless-stopped
    command: [redis-sem, exporter, --listen, "0.0.0.0:9736"]
    environment:
      REDIS_SEM_URL: redis://:${PASSWORD}@sentinel-0:26379?sentinel=semaphores&sentinel_password=${PASSWORD}&node=sentinel-1:26379&node=sentinel-2:26379
    ports: ["127.0.0.1:9736:9736"]

volumes:
  server-0:
  server-1:
  server-2:
  sentinel-0:
  sentinel-1:
  sentinel-2:
