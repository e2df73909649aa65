"""Four py-redis-semaphore workers and four of the module's, for lua_clients.rs."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import redis
from redis_semaphore import Semaphore, SemaphoreConfig

NAME = "semaphore:shared"
LIMIT = 3
ROUNDS = 15
client = redis.Redis(host="127.0.0.1", port=int(sys.argv[1]), socket_timeout=60, protocol=2)


def lua_semaphore():
    config = SemaphoreConfig(name="shared", limit=LIMIT, blpop_timeout=0.05, acquire_timeout=60)
    return Semaphore(client, config)


def work(token):
    client.rpush("tokens", token)
    client.rpush("seen-inside", client.incr("inside"))
    time.sleep(0.01)
    client.decr("inside")


def lua_worker(_):
    for _ in range(ROUNDS):
        semaphore = lua_semaphore()
        with semaphore:
            work(semaphore.fencing_token)


def module_worker(owner):
    for _ in range(ROUNDS):
        grant = client.execute_command(
            "SEM.ACQUIRE", NAME, "LIMIT", LIMIT, "OWNER", owner, "BLOCK", 0
        )
        work(grant[3])
        assert client.execute_command("SEM.RELEASE", NAME, owner) == 1


if sys.argv[2] == "lua":
    with lua_semaphore():
        pass
else:
    # The Lua clients derive a TTL from the top score, so a lease that never lapses must suit them.
    client.execute_command("SEM.ACQUIRE", NAME, "LIMIT", LIMIT, "OWNER", "first", "PERSIST")
    client.persist(f"{NAME}:fencing")
    with lua_semaphore():
        assert client.execute_command("SEM.RELEASE", NAME, "first") == 1

with ThreadPoolExecutor(8) as pool:
    jobs = [pool.submit(worker, i) for i in range(4) for worker in (lua_worker, module_worker)]
    for job in jobs:
        job.result()
