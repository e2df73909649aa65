"""A thread that logs the native client's warnings, and announces losses. No lease depends on it."""

import atexit
import threading
import weakref
from contextlib import suppress
from functools import partial
from typing import Protocol

from . import log
from ._native import Failure, Permit, Reports, begin_exit
from .waiting import FOREVER, Steps, run


class Watched(Protocol):
    _permit: Permit

    def _announce_loss(self) -> None: ...


_reports: Reports | None = None
# This is not a `WeakValueDictionary`, which removes entries in Python code, and so would swallow
# what a signal handler raises meanwhile.
_watched: "dict[int, weakref.ref[Watched]]" = {}


def start() -> Reports:
    """Starts this process's reporter if need be.

    It takes no lock, because a fork or a signal handler could find one held.
    """
    global _reports
    if not (reports := _reports) or not reports.is_ours:
        reports = Reports()
        thread = threading.Thread(
            target=_serve, args=[reports], name="redis-semaphore reporter", daemon=True
        )
        # An interpreter that is ending starts no threads.
        with suppress(RuntimeError):
            thread.start()
        _reports = reports
    return reports


def watch(lease: Watched) -> None:
    _watched[id(lease)] = weakref.ref(lease, partial(_watched.pop, id(lease)))
    if lease._permit.watch(start(), id(lease)):
        lease._announce_loss()


def _serve(reports: Reports) -> None:
    def steps() -> Steps[None]:
        while reports.is_ours:
            yield reports.arrival(), FOREVER
            _deliver(reports)

    # Under gevent this is a greenlet, which a forked child inherits.
    with suppress(Failure):
        run(steps())


def _deliver(reports: Reports) -> None:
    warnings, keys = reports.take()
    for warning in warnings:
        log.warning(warning)
    for key in keys:
        if (reference := _watched.get(key)) and (lease := reference()) and lease._permit.is_open:
            watch(lease)


@atexit.register
def _at_exit() -> None:
    begin_exit()
    if _reports:
        _deliver(_reports)
