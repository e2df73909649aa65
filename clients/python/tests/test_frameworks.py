"""Under the real FastAPI, gevent and Django. Celery runs among the examples."""

import asyncio
import threading

import httpx
import pytest
from fastapi import Depends, FastAPI
from redis_semaphore_native import Semaphore
from support import is_idle, output_of, soon, until
from testbed import TIMEOUT_S


@pytest.mark.parametrize("style", ["with", "acquire", "hold", "async with"])
async def test_a_fastapi_dependency_keeps_to_the_limit(client, config, style):
    semaphore, app = Semaphore(client, config(2)), FastAPI()
    inside, crowds, may_leave = set(), [], threading.Semaphore(0)

    def with_block():
        with semaphore:
            yield

    def by_hand():
        semaphore.acquire()
        try:
            yield
        finally:
            semaphore.release()

    @semaphore.hold()
    def decorated():
        yield

    async def async_block():
        async with semaphore:
            yield

    styles = {"with": with_block, "acquire": by_hand, "hold": decorated, "async with": async_block}

    @app.get("/{number}", dependencies=[Depends(styles[style])])
    async def work(number: int):
        inside.add(number)
        crowds.append(len(inside))
        assert await asyncio.to_thread(may_leave.acquire, timeout=TIMEOUT_S)
        inside.remove(number)

    def arrived():
        return len(inside) + semaphore.status().waiter_count

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as web:
        requests = []
        # One by one, so that the pool gives each the thread that has just entered for another.
        for number in range(8):
            requests.append(asyncio.create_task(web.get(f"/{number}")))
            await until("its arrival", lambda: arrived() == len(requests))
        may_leave.release(8)
        assert {reply.status_code for reply in await soon(asyncio.gather(*requests))} == {200}
    assert max(crowds) == 2
    assert is_idle(semaphore)


GREENLETS = """
    import sys
    if sys.argv[3] == "patched":
        from gevent import monkey
        monkey.patch_all()
    import gevent, redis
    from redis_semaphore_native import Semaphore, SemaphoreConfig
    losses = []
    semaphore = Semaphore(sys.argv[1], SemaphoreConfig(sys.argv[2], 3, 600), losses.append)
    inside, crowds = set(), []

    def work(number):
        with semaphore:
            inside.add(number)
            crowds.append(len(inside))
            while len(crowds) < 3:
                gevent.sleep(0.001)
            gevent.sleep(0.001)
            inside.remove(number)

    gevent.joinall([gevent.spawn(work, number) for number in range(200)], raise_error=True)
    print(len(crowds), max(crowds))

    lease = semaphore.hold(permits=3).acquire()
    waiter = gevent.spawn(semaphore.acquire)
    while not semaphore.status().waiter_count:
        pass
    waiter.kill()
    with gevent.Timeout(0.05, False), semaphore.hold():
        print("entered")
    while semaphore.status().waiter_count:
        gevent.sleep(0.001)

    redis.Redis.from_url(sys.argv[1]).execute_command("SEM.RESET", semaphore.config.key)
    print(lease.wait_lost(), lease.release())
    while not losses:
        gevent.sleep(0.001)
"""


@pytest.mark.parametrize("mode", ["patched", "unpatched"])
def test_greenlets_wait_without_blocking_each_other(server, name, mode):
    assert output_of(GREENLETS, server.url, name, mode) == ["200 3", "True False"]


def test_nothing_leaks_into_a_django_application_under_gevent(server, name):
    source = """
        from gevent import monkey
        monkey.patch_all()
        import asyncio, sys, django, redis
        from django.conf import settings
        from django.db import connection
        from redis_semaphore_native import Mutex
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
        settings.configure(DATABASES={"default": database})
        django.setup()
        with Mutex(redis.Redis.from_url(sys.argv[1]), sys.argv[2]), connection.cursor() as cursor:
            cursor.execute("SELECT 7")
            print(*cursor.fetchone(), asyncio._get_running_loop())
    """
    assert output_of(source, server.url, name) == ["7 None"]
