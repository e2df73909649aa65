"""Waits for native calls as the caller must: as a thread, an asyncio task or a greenlet.

Each operation is written once, as a generator that yields a call and how long to wait for it, and
is told whether the call is done. `run` and `arun` drive it.
"""

import asyncio
import contextvars
import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator
from importlib import import_module
from operator import methodcaller
from typing import Any, ParamSpec, TypeVar

from ._native import LoopWaker, PendingCall, monotonic

T = TypeVar("T")
P = ParamSpec("P")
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
            call, timeout = steps.send(_wait(call, monotonic() + timeout))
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


def both_forms(
    steps: Callable[P, Steps[T]],
) -> tuple[Callable[P, T], Callable[P, Coroutine[Any, Any, T]]]:
    """Makes a blocking method and an async one of the steps `_name`, for `name` and `aname`."""

    def blocking(*arguments: P.args, **keywords: P.kwargs) -> T:
        return run(steps(*arguments, **keywords))

    async def awaitable(*arguments: P.args, **keywords: P.kwargs) -> T:
        return await arun(steps(*arguments, **keywords))

    for prefix, form in (("", blocking), ("a", awaitable)):
        functools.update_wrapper(form, steps)
        form.__name__ = prefix + steps.__name__[1:]
        form.__qualname__ = form.__qualname__.replace(steps.__name__, form.__name__)
    return blocking, awaitable


def _wait(call: PendingCall[Any], until: float) -> bool:
    # Without a hub, this thread has no greenlets to give way to.
    gevent = sys.modules.get("gevent._hub_local")
    hub = gevent and gevent.get_hub_if_exists()
    if hub is not None and sys.modules["gevent"].getcurrent() is not hub:
        waiters = _waiters_of(hub) or _listen_on_gevent(hub)
        return _wait_as_greenlet(waiters, import_module("gevent.lock").Semaphore(0), call, until)
    eventlet = sys.modules.get("eventlet.hubs")
    hub = eventlet and getattr(eventlet._threadlocal, "hub", None)
    if hub is not None and sys.modules["greenlet"].getcurrent() is not hub.greenlet:
        waiters = _waiters_of(hub) or _listen_on_eventlet(hub)
        return _wait_as_greenlet(waiters, sys.modules["eventlet"].Semaphore(0), call, until)
    is_main = threading.get_ident() == threading.main_thread().ident
    interval = _MAIN_POLL_INTERVAL if is_main else _POLL_INTERVAL
    while not call.wait(max(0, min(interval, until - monotonic()))):
        if monotonic() >= until:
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


def _listen_on_gevent(hub: Any) -> _Waiters:
    waiters = _Waiters(methodcaller("release"))
    waker = waiters.waker
    # Each waiter's own timer keeps the hub running.
    watcher = hub.loop.io(waker.fileno(), 1, ref=False)
    watcher.start(lambda: waker.dispatch(waiters.wake) if waker.is_ours else watcher.stop())
    _waiters[hub] = weakref.ref(waiters)
    return waiters


def _listen_on_eventlet(hub: Any) -> _Waiters:
    waiters = _Waiters(methodcaller("release"))
    waker = waiters.waker

    def dispatch(_: object) -> None:
        waker.dispatch(waiters.wake) if waker.is_ours else hub.remove(listener)

    listener = hub.add(hub.READ, waker.fileno(), dispatch, lambda *_: None, lambda: None)
    _waiters[hub] = weakref.ref(waiters)
    return waiters


def _wait_as_greenlet(
    waiters: _Waiters, wake_ups: Any, call: PendingCall[Any], until: float
) -> bool:
    """`wake_ups` is an empty semaphore of the hub's own kind."""
    key = id(call)
    try:
        waiters.by_key[key] = wake_ups
        while not call.poll(waiters.waker, key):
            if (left := until - monotonic()) <= 0:
                return False
            wake_ups.acquire(timeout=min(left, _POLL_INTERVAL))
        return True
    finally:
        waiters.by_key.pop(key, None)
