"""A holder with redis-py alone, which follows docs/guides/writing-a-client.md.

Usage: python with_redis_py.py [STEPS]
It uses REDIS_URL, or the Sentinels in SENTINELS, as HOST:PORT,HOST:PORT.
"""

import os
import sys
import time
import uuid
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

NAME, SERVICE = "semaphore:reports", "semaphores"
TTL_MS, BLOCK_MS, LONGEST_WAIT_S = 30_000, 2_000, 60
# redis-py takes the first word off the errors that it has classes for.
TRANSIENT_CLASSES = (redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError)
TRANSIENT_CODES = ("SEMGRACE", "SEMFULL", "UNBLOCKED force unblock", "NOREPLICAS", "BUSY")


def connect() -> redis.Redis:
    # The timeout outlasts a BLOCK. The retries are ours, since only we know the deadline.
    timeout = BLOCK_MS / 1000 + 1
    options: dict[str, Any] = {"socket_timeout": timeout, "retry": Retry(NoBackoff(), 0)}
    if sentinels := os.environ.get("SENTINELS"):
        pairs = (address.rsplit(":", 1) for address in sentinels.split(","))
        found = redis.Sentinel([(host, int(port)) for host, port in pairs], **options)
        primary: redis.Redis = found.master_for(SERVICE, protocol=3)
        return primary
    url = os.environ.get("REDIS_URL", "redis://127.0.0.1:6379")
    return redis.Redis.from_url(url, protocol=3, **options)


def call(deadline: float, *words: object) -> tuple[Any, float]:
    """Retries until the deadline. Returns the reply, and when the attempt that got it was sent."""
    while (sent := time.monotonic()) < deadline:
        try:
            return server.execute_command(*words), sent
        except redis.RedisError as error:
            if not isinstance(error, TRANSIENT_CLASSES) and not str(error).startswith(
                TRANSIENT_CODES
            ):
                raise
            time.sleep(0.2)
    return None, sent


def acquire() -> tuple[int, float]:
    """Returns the token, and a time before the server began to count the TTL."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < LONGEST_WAIT_S:
        wait = ("BLOCK", BLOCK_MS, "SENIORITY", int(waited * 1000))
        lease = ("LIMIT", 2, "OWNER", owner, "TTL", TTL_MS)
        grant, sent = call(began + LONGEST_WAIT_S, "SEM.ACQUIRE", NAME, *lease, *wait)
        if grant is not None:
            return grant[b"token"], sent
    sys.exit("not acquired within a minute")


server, owner, usable_ttl = connect(), str(uuid.uuid4()), 0.9 * TTL_MS / 1000
try:
    token, since = acquire()
    print(f"acquired with token {token}", flush=True)
    for step in range(1, 1 + int(sys.argv[1] if sys.argv[1:] else 3)):
        time.sleep(0.1)  # The work, in steps that are much shorter than the TTL.
        deadline = since + usable_ttl
        expiry, since = call(deadline, "SEM.REFRESH", NAME, owner, "TOKEN", token)
        if expiry is None or time.monotonic() >= deadline:
            sys.exit("the lease is lost")
        print(f"refreshed after step {step}", flush=True)
finally:
    call(time.monotonic() + 5, "SEM.RELEASE", NAME, owner)
