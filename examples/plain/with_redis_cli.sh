#!/bin/sh
# Acquire with a wait, refresh and release, with redis-cli alone.
# Each call has a connection of its own, and redis-cli never times out on a reply.
set -eu
sem() { redis-cli -u "${REDIS_URL:-redis://127.0.0.1:6379}" -e --raw "$@"; }
name=semaphore:reports
owner=$(uname -n):$$:$(date +%s)

# This also cancels the wait, so it is right however the script ends.
trap 'sem SEM.RELEASE "$name" "$owner" >/dev/null' EXIT
trap 'exit 130' INT TERM

grant=$(sem SEM.ACQUIRE "$name" LIMIT 2 OWNER "$owner" TTL 30000 BLOCK 60000)
[ -n "$grant" ] || { echo "still busy after a minute" >&2; exit 1; }
# The reply has a field or a value on each line.
echo "acquired with token $(echo "$grant" | sed -n '/^token$/{n;p;}')"

for step in 1 2 3; do
  sleep 0.1 # The work, in steps that are much shorter than the TTL.
  [ -n "$(sem SEM.REFRESH "$name" "$owner")" ] || { echo "the lease is lost" >&2; exit 1; }
  echo "refreshed after step $step"
done
