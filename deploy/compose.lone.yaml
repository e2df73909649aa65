# One server, and its exporter. docs/operating/containers.md says how to run it.
x-node: &node
  image: redis-semaphore
  user: "999"
  restart: unless-stopped
  stop_grace_period: 30s
  healthcheck:
    test: 'redis-cli -p "$${ADDRESS##*:}" role | grep -qx -e master -e connected -e sentinel'
    interval: 5s

services:
  server:
    <<: *node
    command: [start-node, server]
    environment:
      REDISCLI_AUTH: ${PASSWORD:?}
      ADDRESS: server:6379
    volumes: ["server:/data"]
    ports: ["127.0.0.1:6379:6379"]
  exporter:
    image: redis-semaphore
    user: "999"
    restart: unless-stopped
    command: [redis-sem, exporter, --listen, "0.0.0.0:9736"]
    environment:
      REDIS_SEM_URL: redis://:${PASSWORD}@server:6379
    ports: ["127.0.0.1:9736:9736"]

volumes:
  server:
