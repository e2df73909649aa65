"""Acquire with a wait, refresh and release, with redis-py alone."""

import os
import sys
import time
import uuid

import redis

URL = os.environ.get("REDIS_URL", "redis://127.0.0.1:6379")
NAME = "semaphore:reports"
WAIT_S = 60

calls = redis.Redis.from_url(URL, socket_timeout=5)
# A wait ties up its connection, and the socket timeout has to outlast it.
waits = redis.Redis.from_url(URL, socket_timeout=WAIT_S + 5, protocol=3, decode_responses=True)

# With an owner id of our own, the release works even if the grant never reaches us.
owner = str(uuid.uuid4())
try:
    grant = waits.execute_command(
        "SEM.ACQUIRE", NAME, "LIMIT", 2, "OWNER", owner, "TTL", 30_000, "BLOCK", WAIT_S * 1000
    )
    if grant is None:
        sys.exit("still busy after a minute")
    print(f"acquired with token {grant['token']}")

    for step in (1, 2, 3):
        time.sleep(0.1)  # The work, in steps that are much shorter than the TTL.
        if calls.execute_command("SEM.REFRESH", NAME, owner) is None:
            sys.exit("the lease is lost")
        print(f"refreshed after step {step}")
finally:
    calls.execute_command("SEM.RELEASE", NAME, owner)
