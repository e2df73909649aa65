"""Cancelled tasks, Ctrl-C, forks and exits leave nothing behind."""

import asyncio
import gc
import signal

import pytest
import redis
from redis_semaphore_native import CommandDeniedError, Mutex, Semaphore
from support import SHORT_LEASE, is_idle, program, queued, soon, until
from testbed import HOST, PATIENCE_S, wait_until


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_cancelled_wait_leaves_the_queue(client, config):
    with Semaphore(client, config()) as holder:
        task = asyncio.create_task(Semaphore(client, config()).aacquire())
        await queued(holder)
        await cancel(task)
        await queued(holder, 0)
    assert is_idle(holder)


async def test_a_wait_cancelled_just_after_its_grant_holds_nothing(client, config):
    waiter = Semaphore(client, config(lock_timeout=600))
    with Semaphore(client, config()) as holder:
        task = asyncio.create_task(waiter.aacquire())
        await queued(holder)
    # This blocks the loop, so the task doesn't hear of its grant.
    wait_until("the grant", lambda: waiter.is_acquired)
    await cancel(task)
    await until("an idle semaphore", lambda: is_idle(holder))
    assert not waiter.is_acquired


async def test_a_cancelled_acquire_whose_reply_is_still_to_come_holds_nothing(
    form, proxy, client, config
):
    observer = Semaphore(client, config())
    semaphore = form.semaphore(proxy, config(lock_timeout=600))
    await semaphore.astatus()
    proxy.hold_replies()
    task = asyncio.create_task(semaphore.aacquire())
    await until("the grant", lambda: observer.status().used_slots)
    await cancel(task)
    proxy.resume()
    await until("an idle semaphore", lambda: is_idle(observer))


@pytest.mark.parametrize("contended", [False, True], ids=["free", "contended"])
async def test_cancelling_at_any_moment_leaks_nothing(client, config, contended):
    semaphore = Semaphore(client, config(1 if contended else 100, lock_timeout=600))

    async def work():
        while True:
            async with semaphore:
                await asyncio.sleep(0)

    for moment in range(60):
        tasks = [asyncio.create_task(work()) for _ in range(4)]
        await asyncio.sleep(moment / 10_000)
        await soon(asyncio.gather(*map(cancel, tasks)))
    await until("an idle semaphore", lambda: is_idle(semaphore))


@pytest.mark.parametrize("lost", [False, True], ids=["held", "lost"])
async def test_a_release_that_overtakes_a_cancelled_renewal_leaks_nothing(own_server, config, lost):
    admin = redis.Redis(HOST, own_server.port)
    semaphore = Semaphore(
        redis.Redis(HOST, own_server.port, socket_timeout=60), config(lock_timeout=600)
    )

    async def work():
        async with semaphore:
            # Refreshes and releases still work, but the renewal's acquire fails and is retried.
            admin.config_set("maxmemory", 1)
            await semaphore.aacquire()

    task = asyncio.create_task(work())
    await until("a refused renewal", lambda: "errorstat_OOM" in admin.info("errorstats"))
    if lost:
        admin.execute_command("ACL", "SETUSER", "default", "-sem.refresh")
        with pytest.raises(CommandDeniedError):
            await semaphore.arefresh()
    await cancel(task)
    admin.config_set("maxmemory", 0)
    await until("the late grant", lambda: admin.info("semaphore")["semaphore_granted"] == 2)
    await until("an idle semaphore", lambda: is_idle(semaphore))


def test_a_task_dropped_with_its_loop_holds_nothing(client, config):
    loop = asyncio.new_event_loop()
    with Semaphore(client, config()) as holder:
        loop.create_task(Semaphore(client, config(lock_timeout=600)).aacquire())  # noqa: RUF006
        loop.run_until_complete(queued(holder))
        loop.close()

    def is_idle_after_collection():
        gc.collect()
        return is_idle(holder)

    wait_until("an idle semaphore", is_idle_after_collection)


JOB = """
    import asyncio, signal, sys, time, redis
    from redis_semaphore_native import Mutex

    signal.signal(signal.SIGINT, signal.default_int_handler)
    host, port, name, form = sys.argv[1:]
    mutex = Mutex(redis.Redis(host, int(port)), name, lock_timeout=600)

    async def work():
        async with mutex:
            print("inside")
            await asyncio.sleep(600)

    try:
        if form == "async":
            asyncio.run(work())
        else:
            with mutex:
                print("inside")
                time.sleep(600)
    except KeyboardInterrupt:
        print("interrupted")
        sys.stdin.read()
"""


@pytest.mark.parametrize("form_name", ["sync", "async"])
def test_ctrl_c_in_a_wait_leaves_the_queue_though_the_process_lives(
    server, client, name, form_name
):
    with Mutex(client, name) as holder, program(JOB, HOST, server.port, name, form_name) as job:
        wait_until("a waiter", lambda: holder.status().waiters)
        job.send_signal(signal.SIGINT)
        assert job.stdout.readline() == "interrupted\n"
        wait_until("an empty queue", lambda: not holder.status().waiters)


@pytest.mark.parametrize("form_name", ["sync", "async"])
def test_ctrl_c_in_a_block_releases(server, client, name, form_name):
    with program(JOB, HOST, server.port, name, form_name) as job:
        assert job.stdout.readline() == "inside\n"
        job.send_signal(signal.SIGINT)
        job.stdin.close()
        assert job.wait(PATIENCE_S) == 0
    assert is_idle(Mutex(client, name))


def test_a_paused_process_knows_of_its_loss_as_soon_as_it_wakes(server, client, name):
    source = """
        import sys, redis
        from redis_semaphore_native import Mutex
        with Mutex(redis.Redis(sys.argv[1], sys.argv[2]), sys.argv[3], lock_timeout=2) as mutex:
            print(mutex.is_lost)
            input()
            print(mutex.is_lost)
    """
    with program(source, HOST, server.port, name) as job:
        assert job.stdout.readline() == "False\n"
        job.send_signal(signal.SIGSTOP)
        wait_until("the lease to lapse", lambda: is_idle(Mutex(client, name)))
        print(file=job.stdin, flush=True)
        job.send_signal(signal.SIGCONT)
        assert job.stdout.readline() == "True\n"


def test_a_forked_child_has_its_own_leases_and_leaves_its_parents_alone(server, name):
    source = """
        import os, sys, redis
        from redis_semaphore_native import Semaphore, SemaphoreConfig
        host, port, name = sys.argv[1:]
        client = redis.Redis(host, port, socket_timeout=600)
        semaphore = Semaphore(client, SemaphoreConfig(name, 2))
        with semaphore:
            if os.fork() == 0:
                print(semaphore.is_acquired, semaphore.acquire().used_slots)
                sys.exit()
            os.wait()
            print(semaphore.refresh(), semaphore.status().used_slots)
    """
    with program(source, HOST, server.port, name) as job:
        assert job.communicate(timeout=PATIENCE_S)[0] == "False 2\nTrue 1\n"


UNFINISHED_GENERATOR = """
    import gc, sys, redis
    from redis_semaphore_native import Mutex, background
    mutex = Mutex(redis.Redis(sys.argv[1], sys.argv[2]), sys.argv[3], lock_timeout=600)

    def rows():
        with mutex:
            yield

    cycle = [rows()]
    cycle.append(cycle)
    next(cycle[0])
"""


def test_a_block_that_is_left_as_the_interpreter_ends_does_not_hang_it(server, name):
    with program(UNFINISHED_GENERATOR, HOST, server.port, name) as job:
        assert job.wait(PATIENCE_S) == 0


def test_a_block_that_the_collector_leaves_on_the_heartbeats_thread_releases(server, client, name):
    collection = """
    gc.disable()
    del cycle
    background.loop().call_soon_threadsafe(gc.collect)
    print("dropped")
    input()
    """
    with program(UNFINISHED_GENERATOR + collection, HOST, server.port, name) as job:
        assert job.stdout.readline() == "dropped\n"
        wait_until("the release", lambda: is_idle(Mutex(client, name)))


def test_any_other_call_from_a_finalizer_at_exit_fails_rather_than_hangs(server, name):
    source = """
        import sys, redis
        from redis_semaphore_native import Mutex

        class Job(Mutex):
            def __del__(self):
                try:
                    self.status()
                except RuntimeError:
                    print("refused")

        job = Job(redis.Redis(sys.argv[1], sys.argv[2]), sys.argv[3])
        job.status()
    """
    with program(source, HOST, server.port, name) as job:
        assert job.communicate(timeout=PATIENCE_S)[0] == "refused\n"


def test_a_thread_that_outlives_the_main_one_can_still_connect(server, name):
    source = """
        import sys, threading, redis
        from redis_semaphore_native import Mutex
        port, name, lease = sys.argv[1:]

        def work():
            threading.main_thread().join()
            with Mutex(redis.Redis("localhost", port), name, lock_timeout=float(lease)) as mutex:
                print(mutex.is_acquired)

        threading.Thread(target=work).start()
    """
    with program(source, server.port, name, SHORT_LEASE) as job:
        assert job.communicate(timeout=PATIENCE_S)[0] == "True\n"
