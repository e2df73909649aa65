"""Cancelled tasks, Ctrl-C, forks and exits leave nothing behind."""

import asyncio
import gc
import itertools
import signal
import sys

import pytest
import redis
from redis_semaphore_native import Client, Mutex, Semaphore
from support import (
    SHORT_LEASE,
    in_thread,
    is_idle,
    output_of,
    program,
    queued,
    soon,
    until,
    wait_until_idle,
)
from testbed import HOST, TIMEOUT_S, wait_until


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
    # This blocks the loop, so the task doesn't receive its grant.
    wait_until("the grant", lambda: holder.status().used_slots)
    await cancel(task)
    await until("an idle semaphore", lambda: is_idle(holder))
    assert not waiter.is_acquired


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
        assert job.wait(TIMEOUT_S) == 0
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


UNFINISHED_GENERATOR = """
    import sys, redis
    from redis_semaphore_native import Mutex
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
        assert job.wait(TIMEOUT_S) == 0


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
        assert job.communicate(timeout=TIMEOUT_S)[0] == "True\n"


@pytest.mark.parametrize(("persist", "left"), [(False, 0), (True, 1)])
def test_an_exit_releases_what_a_daemon_thread_holds(server, name, persist, left):
    source = f"""
        import sys, threading
        from redis_semaphore_native import Client
        mutex, is_in = Client(sys.argv[1]).mutex(sys.argv[2], ttl=600), threading.Event()

        def work():
            with mutex.hold(persist={persist}):
                is_in.set()
                threading.Event().wait()

        threading.Thread(target=work, daemon=True).start()
        is_in.wait()
    """
    output_of(source, server.url, name)
    assert Client(server.url).mutex(name).status().used == left


@pytest.mark.parametrize("block", ["semaphore", "semaphore.hold()"])
def test_a_signal_handler_that_raises_at_any_moment_leaks_nothing(server, client, config, block):
    source = f"""
        import random, signal, sys
        from redis_semaphore_native import Semaphore, SemaphoreConfig
        semaphore = Semaphore(sys.argv[1], SemaphoreConfig(sys.argv[2], 10_000, lock_timeout=600))
        # Their tracebacks keep every frame alive, so nothing is left to the collector.
        caught = []

        class SoftLimit(Exception):
            pass

        def interrupt(*_):
            raise SoftLimit

        signal.signal(signal.SIGALRM, interrupt)
        random.seed(1)
        for _ in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 1e-3))
                # It ends only if the exception is never swallowed.
                while True:
                    with {block}:
                        pass
            except SoftLimit as error:
                caught.append(error)
        print(len(caught))
        input()
    """
    with program(source, server.url, config().name) as job:
        assert in_thread(job.stdout.readline).result(TIMEOUT_S) == "1000\n"
        wait_until_idle(Semaphore(client, config()))


@pytest.mark.parametrize("block", ["semaphore", "hold"])
def test_an_exception_before_any_line_of_a_block_leaks_nothing(client, config, block):
    """Signals find most of these moments only by luck."""
    semaphore = Semaphore(client, config(10_000, lock_timeout=600))
    manager, caught = semaphore.hold() if block == "hold" else semaphore, []

    def raise_at(countdown):
        def trace(frame, event, _):
            if "redis_semaphore_native" not in frame.f_code.co_filename:
                return None
            if event in ("call", "line") and next(countdown, None) is None:
                raise KeyboardInterrupt
            return trace

        return trace

    for moment in itertools.count():
        try:
            sys.settrace(raise_at(iter(range(moment))))
            with manager:
                pass
            break
        except KeyboardInterrupt as error:
            caught.append(error)
        finally:
            sys.settrace(None)
    assert len(caught) > 100
    wait_until_idle(semaphore)


def test_forked_children_have_their_own_leases_and_leave_their_parents_alone(server, name):
    source = """
        import os, sys, threading
        from redis_semaphore_native import Semaphore, SemaphoreConfig
        semaphore = Semaphore(sys.argv[1], SemaphoreConfig(sys.argv[2], 2))
        busy = Semaphore(sys.argv[1], SemaphoreConfig(sys.argv[2] + "-busy", 1))

        def churn():
            while True:
                with busy:
                    pass

        threading.Thread(target=churn, daemon=True).start()
        with semaphore:
            for _ in range(20):
                if os.fork() == 0:
                    inherited = semaphore.is_acquired
                    with semaphore:
                        print(inherited, semaphore.status().used_slots)
                    sys.exit()
                assert os.wait()[1] == 0
            print(semaphore.refresh(), semaphore.status().used_slots)
    """
    assert output_of(source, server.url, name) == ["False 2"] * 20 + ["True 1"]


def test_a_forked_child_does_not_keep_its_dead_parents_wait_alive(own_server):
    source = """
        import os, sys, threading
        from redis_semaphore_native import Mutex
        threading.Thread(target=Mutex(sys.argv[1], "shared").acquire, daemon=True).start()
        input()
        if os.fork() == 0:
            print("forked")
            sys.stdin.read()
        os._exit(0)
    """
    admin = redis.Redis(HOST, own_server.port)
    admin.execute_command("SEM.ACQUIRE", "mutex:shared", "LIMIT", 1, "TTL", 600_000)
    with program(source, own_server.url) as job:
        wait_until("a waiter", lambda: admin.info("semaphore")["semaphore_waiters"])
        print(file=job.stdin, flush=True)
        assert job.stdout.readline() == "forked\n"
        wait_until("closed connections", lambda: len(admin.client_list()) == 1)
        assert admin.info("semaphore")["semaphore_waiters"] == 0
