"""Who is calling: a thread or a task, in one context.

A pool's thread serves many callers, each in a copy of its own context. Child tasks and
`asyncio.to_thread` inherit the context, and with it the callers that started them.
"""

import asyncio
import threading
import weakref
from contextvars import ContextVar
from typing import Any

from .lease import Lease, LeaseSet

# The lineage is cut off here, so that tasks which start each other for ever can't grow it without
# bound.
MOST_ANCESTORS = 8


class Caller:
    def __init__(self, runner: object) -> None:
        self.runner = weakref.ref(runner)


class _OfThisThread(threading.local):
    def __init__(self) -> None:
        self.kept = LeaseSet()


_thread = _OfThisThread()
_kept_by_task: "weakref.WeakKeyDictionary[object, LeaseSet]" = weakref.WeakKeyDictionary()
_lineage: ContextVar[tuple[Caller, ...]] = ContextVar("redis_semaphore_callers", default=())


def _task() -> "asyncio.Task[Any] | None":
    loop = asyncio._get_running_loop()
    return asyncio.current_task(loop) if loop else None


def lineage() -> tuple[Caller, ...]:
    """This caller, and then those that started it."""
    runner, known = _task() or _thread.kept, _lineage.get()
    if not known or known[0].runner() is not runner:
        known = (Caller(runner), *known[:MOST_ANCESTORS])
        _lineage.set(known)
    return known


def keep(lease: Lease[Any]) -> None:
    """Keeps the lease from the collector for as long as this thread or task runs."""
    if (task := _task()) is None:
        return _thread.kept.add(lease)
    if (kept := _kept_by_task.get(task)) is None:
        kept = _kept_by_task[task] = LeaseSet()
        task.add_done_callback(_kept_by_task.pop)
    kept.add(lease)
