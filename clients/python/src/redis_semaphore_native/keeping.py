"""Keeps a lease that is released by hand from the collector, while its thread or task runs."""

import asyncio
import threading
import weakref
from typing import Any

from .lease import Lease, LeaseSet


class _OfThisThread(threading.local):
    def __init__(self) -> None:
        self.kept = LeaseSet()


_thread = _OfThisThread()
_kept_by_task: "weakref.WeakKeyDictionary[object, LeaseSet]" = weakref.WeakKeyDictionary()


def _task() -> "asyncio.Task[Any] | None":
    loop = asyncio._get_running_loop()
    return asyncio.current_task(loop) if loop else None


def runner() -> object:
    """Stands for this task, or else this thread, for as long as that runs."""
    return _task() or _thread.kept


def kept() -> LeaseSet:
    """The leases that this thread or task keeps."""
    if (task := _task()) is None:
        return _thread.kept
    if (leases := _kept_by_task.get(task)) is None:
        leases = _kept_by_task[task] = LeaseSet()
        task.add_done_callback(_kept_by_task.pop)
    return leases


def keep(lease: Lease[Any]) -> None:
    kept().add(lease)
