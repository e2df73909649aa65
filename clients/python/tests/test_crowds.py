"""Thousands of waits and leases in one process."""

import asyncio
import os
from contextlib import asynccontextmanager, suppress

import testbed
from redis_semaphore_native import Mutex, Semaphore
from support import output_of, queued, soon
from testbed import HOST

ONE_WAY_S = 0.1


def test_1500_tasks_wait_and_5000_leases_live_on_a_few_descriptors():
    source = """
        import asyncio, resource, sys, time, redis.asyncio
        from redis_semaphore_native import Semaphore, SemaphoreConfig
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        client = redis.asyncio.Redis.from_url(sys.argv[1])
        # A debug build on a busy machine can't be held to a short TTL.
        semaphore = Semaphore(client, SemaphoreConfig("crowd", 5000, 600, refresh_interval=5))

        async def work():
            async with semaphore:
                pass

        async def main():
            leases = await asyncio.gather(*(semaphore.hold().aacquire() for _ in range(5000)))
            waiters = asyncio.gather(*(work() for _ in range(1500)))
            while (await semaphore.astatus(1)).waiter_count < 1500:
                await asyncio.sleep(0.05)
            # With the loop blocked, until every lease has been refreshed.
            now = time.time()
            while semaphore.status(1).holders[0].expires_at < now + 600:
                time.sleep(0.05)
            print(sum(await asyncio.gather(*(lease.arelease() for lease in leases))))
            print(len(await waiters))

        asyncio.run(main())
    """
    with testbed.server("maxclients 10") as server:
        assert output_of(source, server.url) == ["5000", "1500"]


def test_event_loops_that_come_and_go_leave_no_descriptor_behind(client, name):
    async def work():
        async with Mutex(client, name):
            pass

    asyncio.run(work())
    before = len(os.listdir("/dev/fd"))
    for _ in range(50):
        asyncio.run(work())
    assert len(os.listdir("/dev/fd")) <= before


@asynccontextmanager
async def long_link(path, port):
    async def carry(reader, writer):
        loop, chunks = asyncio.get_running_loop(), asyncio.Queue()
        with suppress(ConnectionError):
            while chunk := await reader.read(2**20):
                chunks.put_nowait(chunk)
                loop.call_later(ONE_WAY_S, lambda: writer.write(chunks.get_nowait()))
        writer.close()

    async def relay(near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection(HOST, port)
        await asyncio.gather(carry(near_reader, far_writer), carry(far_reader, near_writer))

    listener = await asyncio.start_unix_server(relay, path)
    try:
        yield f"unix://{path}"
    finally:
        listener.close()


async def test_1000_waiters_on_a_long_link_do_not_hold_up_a_free_mutex(
    own_server, config, short_path
):
    async with long_link(short_path / "link", own_server.port) as url:
        semaphore, near = Semaphore(url, config(1000)), Semaphore(own_server.url, config(1000))
        with near.hold(permits=1000):
            waiters = [asyncio.create_task(semaphore.hold().aacquire()) for _ in range(1000)]
            await asyncio.sleep(0)
            async with Mutex(url, "free").hold(timeout=0):
                await queued(near, 1000)
        leases = await soon(asyncio.gather(*waiters))
        assert all(await soon(asyncio.gather(*(lease.arelease() for lease in leases))))
        semaphore.close()
