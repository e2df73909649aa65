"""The one thread on which this package talks to servers.

It runs an event loop of its own, so a heartbeat goes on while the application's loop is blocked,
and a waiter costs a connection but no thread. It starts at the first call, and anew after a fork.
"""

import asyncio
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
Work = Coroutine[Any, Any, T]

# How long a caller stays for a clean-up. On a silent server the rest goes on without it.
CLEAN_UP_WAIT = 1.0


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self.tasks: set[asyncio.Task[Any]] = set()
        self.thread = threading.Thread(target=self.run_forever, name="redis-semaphore", daemon=True)
        self.thread.start()

    def run_in_executor(  # type: ignore[override]
        self, executor: None, func: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        # Host names are resolved here. Python's thread pools refuse work once the main thread has
        # ended, though the application's other threads may go on for hours.
        future: Future[T] = _uncancellable()

        def call() -> None:
            try:
                future.set_result(func(*args))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        return asyncio.wrap_future(future, loop=self)


_loop: _Loop | None = None
_starting = threading.Lock()


def _forget_loop() -> None:
    global _loop, _starting
    _loop, _starting = None, threading.Lock()


def after_fork(in_child: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=in_child)


after_fork(_forget_loop)


def loop() -> _Loop:
    global _loop
    # Later calls take no lock, so a signal handler may make one.
    if _loop is None:
        with _starting:
            _loop = _loop or _Loop()
    return _loop


def is_current(candidate: asyncio.AbstractEventLoop) -> bool:
    """False for the loop of the process that this one was forked from."""
    return candidate is _loop


def submit(work: Work[T]) -> Future[T]:
    """Starts `work`, from any thread. It runs to its end whatever becomes of the caller."""
    future: Future[T] = _uncancellable()

    async def report() -> None:
        try:
            future.set_result(await work)
        except (Exception, asyncio.CancelledError) as error:
            future.set_exception(error)

    loop().call_soon_threadsafe(spawn, report())
    return future


def _can_wait() -> bool:
    """A finalizer may run on the background thread itself, or after the interpreter stopped it."""
    return not sys.is_finalizing() and threading.get_ident() != loop().thread.ident


def run(work: Work[T]) -> T:
    if not _can_wait():
        work.close()
        raise RuntimeError("can't wait for the server on the heartbeat's thread or as Python exits")
    return submit(work).result()


async def arun(work: Work[T]) -> T:
    return await asyncio.wrap_future(submit(work))


def finish(work: Work[T]) -> T | None:
    """Like `run`, but an interrupted caller stays a moment, as its process may be about to end.

    A caller that can't wait gets `None` at once.
    """
    future = submit(work)
    if not _can_wait():
        return None
    try:
        return future.result()
    except (KeyboardInterrupt, SystemExit):
        wait([future], CLEAN_UP_WAIT)
        raise


async def afinish(work: Work[T]) -> T:
    future = submit(work)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        with suppress(Exception):
            await asyncio.wait_for(asyncio.wrap_future(future), CLEAN_UP_WAIT)
        raise


def spawn(work: Work[T]) -> asyncio.Task[T]:
    """Starts a task, from the background thread. Nobody has to keep it or read its outcome."""
    task = loop().create_task(work)
    loop().tasks.add(task)
    task.add_done_callback(_retire)
    return task


def _retire(task: asyncio.Task[Any]) -> None:
    loop().tasks.discard(task)
    with suppress(asyncio.CancelledError):
        task.exception()


async def ends_within(task: asyncio.Future[Any], seconds: float | None) -> bool:
    """Unlike `wait_for`, this neither cancels a late task nor waits for it to unwind."""
    await asyncio.wait([task], timeout=seconds)
    return task.done()


async def briefly(work: Work[Any]) -> None:
    await ends_within(spawn(work), CLEAN_UP_WAIT)


def _uncancellable() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
