"""Ties the exit of a `with` block to its entry, whichever threads or tasks the two run on.

A `with` statement and an `ExitStack` look `__exit__` up just before they call `__enter__`, and keep
what they found. So each lookup makes a new `Entry`, and `__enter__` puts its lease in there. An
exit that is looked up later, as by a subclass's `super().__exit__`, acts like a `release`.
"""

import asyncio
import sys
import weakref
from collections.abc import Awaitable
from contextvars import ContextVar
from types import CodeType, TracebackType
from typing import TYPE_CHECKING, Any

from ._native import Guard
from .lease import Lease
from .waiting import FOREVER, SHORT_TIMEOUT, Steps, arun, run

_latest: "ContextVar[weakref.ref[Entry] | None]" = ContextVar("redis_semaphore_entry", default=None)


class Entry(Guard):
    lease: Lease[Any] | None = None
    is_paired = False
    """Whether the `with` statement that entered it will also call it as its `__exit__`."""
    is_entering = False
    is_taken = False
    statement: tuple[int, CodeType] | None = None
    """The frame that has the `with`."""

    def __init__(self, block: "Block | None", is_async: bool) -> None:
        self.block, self.is_async = block, is_async

    @staticmethod
    def take(block: "Block", is_async: bool) -> "Entry":
        entry = _find()
        if entry and not entry.is_taken and entry.is_async == is_async and entry.suits(block):
            entry.block, entry.is_paired = block, True
        else:
            entry = Entry(block, is_async)
            _latest.set(weakref.ref(entry))
        entry.is_taken = entry.is_entering = True
        return entry

    @staticmethod
    def entering(block: "Block") -> "Entry | None":
        """The entry for which this block's `acquire` is being called."""
        entry = _find()
        is_for_it = entry and entry.is_entering and entry.block is block and not entry.lease
        return entry if is_for_it else None

    def suits(self, block: "Block") -> bool:
        return self.block is None or self.block is block

    def leave(self, *arguments: Any) -> Awaitable[None] | None:
        """Its last three arguments are those of `__exit__`. One from a class has the block too."""
        error_type = arguments[-3]
        block: Any = arguments[0] if len(arguments) > 3 else self.block
        was_entered, self.is_paired, self.is_taken = self.is_paired, False, True
        lease, self.lease = self.lease, None
        steps = _leave(block, lease, was_entered, error_type is not None)
        if not self.is_async:
            return run(steps)
        if error_type is GeneratorExit and not asyncio._get_running_loop():
            # The task was dropped with its loop, and can await nothing that takes time.
            next(steps, None)
            steps = _nothing()
        return arun(steps)


def _find() -> Entry | None:
    reference = _latest.get()
    return reference() if reference else None


def _nothing() -> Steps[None]:
    yield from ()


def _leave(block: "Block", lease: Lease | None, was_entered: bool, has_failed: bool) -> Steps[None]:
    """What goes wrong here never hides the block's own exception."""
    if not was_entered:
        lease = block._unscoped_lease()
    if not lease:
        return
    successor = block._successor(lease)
    leases = (lease, successor) if successor else (lease,)
    for each in leases:
        yield from each._release(SHORT_TIMEOUT if has_failed else FOREVER)
    for each in leases:
        if not has_failed and each._target.raises_after_loss:
            each.check()


class _Exit:
    def __init__(self, is_async: bool) -> None:
        self._is_async = is_async

    def __get__(self, block: "Block | None", _class: type | None = None) -> Entry:
        entry = Entry(block, self._is_async)
        if block is not None:
            frame = sys._getframe(1)
            entry.statement = id(frame), frame.f_code
        _latest.set(weakref.ref(entry))
        return entry


def running_statements() -> set[tuple[int, CodeType]]:
    found, frame = set(), sys._getframe(1).f_back
    while frame:
        found.add((id(frame), frame.f_code))
        frame = frame.f_back
    return found


class Block:
    """A subclass's `__enter__` takes an `Entry`, and gives it back after any exception."""

    def _unscoped_lease(self) -> Lease[Any] | None:
        """The lease for an exit that doesn't know its entry."""
        raise NotImplementedError

    def _successor(self, lease: Lease[Any]) -> Lease[Any] | None:
        """The lease that the block's body has taken in place of the block's own."""
        return None

    if TYPE_CHECKING:

        def __exit__(
            self,
            error_type: type[BaseException] | None,
            error: BaseException | None,
            traceback: TracebackType | None,
            /,
        ) -> None: ...

        async def __aexit__(
            self,
            error_type: type[BaseException] | None,
            error: BaseException | None,
            traceback: TracebackType | None,
            /,
        ) -> None: ...

    else:
        __exit__ = _Exit(is_async=False)
        __aexit__ = _Exit(is_async=True)
