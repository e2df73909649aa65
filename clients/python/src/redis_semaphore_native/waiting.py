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

from ._native import Bell, Call

T = TypeVar("T")
Steps = Generator[tuple[Call[Any], float], bool, T]

FOREVER = math.inf
# How long a caller that is leaving anyway stays for a silent server.
BRIEFLY = 1.0
# Signal handlers, and exceptions sent by other threads, get their turn between two naps.
_MAIN_NAP, _NAP = 0.05, 1.0


def run(steps: Steps[T]) -> T:
    try:
        call, patience = next(steps)
        while True:
            call, patience = steps.send(_wait(call, time.monotonic() + patience))
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        steps.close()


async def arun(steps: Steps[T]) -> T:
    try:
        call, patience = next(steps)
        loop = asyncio.get_running_loop()
        sleepers = _sleepers_of(loop) or _listen_on(loop)
        while True:
            key = id(call)
            late: list[bool] = []
            timer = None
            if patience != FOREVER:
                timer = loop.call_later(patience, sleepers.give_up, key, late)
            try:
                while not (is_done := call.poll(sleepers.bell, key)) and not late:
                    future = sleepers.by_key[key] = loop.create_future()
                    await future
            finally:
                sleepers.by_key.pop(key, None)
                if timer:
                    timer.cancel()
            call, patience = steps.send(is_done)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        steps.close()


def _wait(call: Call[Any], until: float) -> bool:
    # Without a hub, this thread has no greenlets to give way to.
    gevent = sys.modules.get("gevent._hub_local")
    hub = gevent and gevent.get_hub_if_exists()
    if hub is not None and sys.modules["gevent"].getcurrent() is not hub:
        return _wait_as_greenlet(hub, call, until)
    nap = _MAIN_NAP if threading.get_ident() == threading.main_thread().ident else _NAP
    while not call.wait(max(0, min(nap, until - time.monotonic()))):
        if time.monotonic() >= until:
            return False
    return True


class _Sleepers:
    """The waiters of one event loop. Only that loop keeps this alive."""

    def __init__(self, wake: Callable[[Any], object]) -> None:
        self.bell = Bell()
        self.by_key: dict[int, Any] = {}
        self._wake = wake

    def wake(self, key: int) -> None:
        if (sleeper := self.by_key.get(key)) is not None:
            self._wake(sleeper)

    def give_up(self, key: int, late: list[bool]) -> None:
        late.append(True)
        self.wake(key)


_sleepers: "weakref.WeakKeyDictionary[object, weakref.ref[_Sleepers]]" = weakref.WeakKeyDictionary()


def _sleepers_of(loop: object) -> _Sleepers | None:
    found = _sleepers.get(loop)
    sleepers = found() if found else None
    return sleepers if sleepers and sleepers.bell.is_ours else None


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


def _listen_on(loop: asyncio.AbstractEventLoop) -> _Sleepers:
    sleepers = _Sleepers(_resolve)
    bell = sleepers.bell
    # The reader would keep this caller's context for as long as the loop lives.
    contextvars.Context().run(loop.add_reader, bell.fileno(), bell.answer, sleepers.wake)
    _sleepers[loop] = weakref.ref(sleepers)
    return sleepers


def _wait_as_greenlet(hub: Any, call: Call[Any], until: float) -> bool:
    from gevent.event import Event  # type: ignore[import-untyped, unused-ignore]

    if not (sleepers := _sleepers_of(hub)):
        sleepers = _Sleepers(Event.set)
        # Each waiter's own timer keeps the hub running.
        watcher = hub.loop.io(sleepers.bell.fileno(), 1, ref=False)
        bell = sleepers.bell
        watcher.start(lambda: bell.answer(sleepers.wake) if bell.is_ours else watcher.stop())
        _sleepers[hub] = weakref.ref(sleepers)
    event, key = Event(), id(call)
    try:
        sleepers.by_key[key] = event
        while not call.poll(sleepers.bell, key):
            if (left := until - time.monotonic()) <= 0:
                return False
            event.wait(min(left, _NAP))
            event.clear()
        return True
    finally:
        sleepers.by_key.pop(key, None)
