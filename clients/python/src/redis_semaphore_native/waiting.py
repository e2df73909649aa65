"""Waits for native calls as the caller must: as a thread, an asyncio task or a greenlet.

Each operation is written once, as a generator that yields a call and how long to wait for it, and
is told whether the call is done. `run` and `arun` drive it.
"""

import asyncio
import contextvars
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from ._native import LoopWaker, PendingCall

T = TypeVar("T")
Steps = Generator[tuple[PendingCall[Any], float], bool, T]

FOREVER = math.inf
# How long to wait for a silent server when the reply is not essential, as when the caller is
# leaving with an exception.
SHORT_TIMEOUT = 1.0
# A blocked thread returns to Python this often, so that signal handlers and exceptions sent by
# other threads can run.
_MAIN_POLL_INTERVAL, _POLL_INTERVAL = 0.05, 1.0


def run(steps: Steps[T]) -> T:
    try:
        call, timeout = next(steps)
        while True:
            call, timeout = steps.send(_wait(call, time.monotonic() + timeout))
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        steps.close()


async def arun(steps: Steps[T]) -> T:
    try:
        call, timeout = next(steps)
        loop = asyncio.get_running_loop()
        waiters = _waiters_of(loop) or _listen_on(loop)
        while True:
            key = id(call)
            late: list[bool] = []
            timer = None
            if timeout != FOREVER:
                timer = loop.call_later(timeout, waiters.give_up, key, late)
            try:
                while not (is_done := call.poll(waiters.waker, key)) and not late:
                    future = waiters.by_key[key] = loop.create_future()
                    await future
            finally:
                waiters.by_key.pop(key, None)
                if timer:
                    timer.cancel()
            call, timeout = steps.send(is_done)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        steps.close()


def _wait(call: PendingCall[Any], until: float) -> bool:
    # Without a hub, this thread has no greenlets to give way to.
    gevent = sys.modules.get("gevent._hub_local")
    hub = gevent and gevent.get_hub_if_exists()
    if hub is not None and sys.modules["gevent"].getcurrent() is not hub:
        return _wait_as_greenlet(hub, call, until)
    is_main = threading.get_ident() == threading.main_thread().ident
    interval = _MAIN_POLL_INTERVAL if is_main else _POLL_INTERVAL
    while not call.wait(max(0, min(interval, until - time.monotonic()))):
        if time.monotonic() >= until:
            return False
    return True


class _Waiters:
    """The waiters of one event loop. Only that loop keeps this alive."""

    def __init__(self, wake: Callable[[Any], object]) -> None:
        self.waker = LoopWaker()
        self.by_key: dict[int, Any] = {}
        self._wake = wake

    def wake(self, key: int) -> None:
        if (waiter := self.by_key.get(key)) is not None:
            self._wake(waiter)

    def give_up(self, key: int, late: list[bool]) -> None:
        late.append(True)
        self.wake(key)


_waiters: "weakref.WeakKeyDictionary[object, weakref.ref[_Waiters]]" = weakref.WeakKeyDictionary()


def _waiters_of(loop: object) -> _Waiters | None:
    found = _waiters.get(loop)
    waiters = found() if found else None
    return waiters if waiters and waiters.waker.is_ours else None


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


def _listen_on(loop: asyncio.AbstractEventLoop) -> _Waiters:
    waiters = _Waiters(_resolve)
    waker = waiters.waker
    # An empty context keeps the reader from holding on to this caller's until the loop ends.
    contextvars.Context().run(loop.add_reader, waker.fileno(), waker.dispatch, waiters.wake)
    _waiters[loop] = weakref.ref(waiters)
    return waiters


def _wait_as_greenlet(hub: Any, call: PendingCall[Any], until: float) -> bool:
    from gevent.event import Event  # type: ignore[import-untyped, unused-ignore]

    if not (waiters := _waiters_of(hub)):
        waiters = _Waiters(Event.set)
        # Each waiter's own timer keeps the hub running.
        watcher = hub.loop.io(waiters.waker.fileno(), 1, ref=False)
        waker = waiters.waker
        watcher.start(lambda: waker.dispatch(waiters.wake) if waker.is_ours else watcher.stop())
        _waiters[hub] = weakref.ref(waiters)
    event, key = Event(), id(call)
    try:
        waiters.by_key[key] = event
        while not call.poll(waiters.waker, key):
            if (left := until - time.monotonic()) <= 0:
                return False
            event.wait(min(left, _POLL_INTERVAL))
            event.clear()
        return True
    finally:
        waiters.by_key.pop(key, None)
