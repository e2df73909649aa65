"""The semaphores and rate limiters that a `Client` gives."""

from typing import TYPE_CHECKING, Any, Literal, overload

from .blocks import Block, Entry
from .errors import BusyError
from .hold import Hold
from .lease import Lease
from .limiter import Limiter
from .request import Request, WaitOptions
from .target import Target

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Acquirable(Limiter, Block):
    """Each call has a lease of its own, so threads and tasks can share one object.

    `with limiter:` is `with limiter.hold():`.
    """

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._plain: Hold[None] = Hold(Request(target, None, None, {}))

    def __enter__(self) -> Lease[None]:
        return self._plain._run(Entry.take(self, is_async=False))

    async def __aenter__(self) -> Lease[None]:
        return await self._plain._arun(Entry.take(self, is_async=True))

    def __repr__(self) -> str:
        return f"<{self._fixed.kind} {self.name!r}>"

    def _hold(self, permits: int | None, slot: bool | None, options: WaitOptions) -> Hold[Any]:
        if permits is None and slot is None and not options:
            return self._plain
        return Hold(Request(self._fixed, permits, slot, options))

    def _try(
        self, permits: int | None, slot: bool | None, options: WaitOptions
    ) -> Lease[Any] | None:
        try:
            return self._hold(permits, slot, {"timeout": 0, **options}).acquire()
        except BusyError:
            return None

    async def _atry(
        self, permits: int | None, slot: bool | None, options: WaitOptions
    ) -> Lease[Any] | None:
        try:
            return await self._hold(permits, slot, {"timeout": 0, **options}).aacquire()
        except BusyError:
            return None

    def _unscoped_lease(self) -> Lease[Any] | None:
        return self._plain._unscoped_lease()


class NamedSemaphore(Acquirable):
    """A semaphore or a mutex. `permits` is a lease's weight, and `slot` asks for numbers."""

    @overload
    def hold(
        self, permits: int | None = None, *, slot: Literal[True], **options: "Unpack[WaitOptions]"
    ) -> Hold[int]: ...

    @overload
    def hold(
        self,
        permits: int | None = None,
        *,
        slot: bool | None = None,
        **options: "Unpack[WaitOptions]",
    ) -> Hold[int | None]: ...

    def hold(
        self,
        permits: int | None = None,
        *,
        slot: bool | None = None,
        **options: "Unpack[WaitOptions]",
    ) -> Hold[Any]:
        """For `with`, `async with` and `@`."""
        return self._hold(permits, slot, options)

    def acquire(
        self,
        permits: int | None = None,
        *,
        slot: bool | None = None,
        **options: "Unpack[WaitOptions]",
    ) -> Lease:
        """Waits for a lease to release by hand."""
        return self._hold(permits, slot, options).acquire()

    async def aacquire(
        self,
        permits: int | None = None,
        *,
        slot: bool | None = None,
        **options: "Unpack[WaitOptions]",
    ) -> Lease:
        return await self._hold(permits, slot, options).aacquire()

    def try_acquire(
        self,
        permits: int | None = None,
        *,
        slot: bool | None = None,
        **options: "Unpack[WaitOptions]",
    ) -> Lease | None:
        """Like `acquire`, but `None` if it is busy. The timeout is 0 unless you give one."""
        return self._try(permits, slot, options)

    async def atry_acquire(
        self,
        permits: int | None = None,
        *,
        slot: bool | None = None,
        **options: "Unpack[WaitOptions]",
    ) -> Lease | None:
        return await self._atry(permits, slot, options)


class NamedRateLimiter(Acquirable):
    """A call's `permits` are its cost. They count for one window, and need no release."""

    def hold(self, permits: int | None = None, **options: "Unpack[WaitOptions]") -> Hold[None]:
        """For `with`, `async with` and `@`. The block's end gives nothing back."""
        return self._hold(permits, None, options)

    def acquire(self, permits: int | None = None, **options: "Unpack[WaitOptions]") -> Lease[None]:
        """Waits until a call of this cost fits."""
        return self._hold(permits, None, options).acquire()

    async def aacquire(
        self, permits: int | None = None, **options: "Unpack[WaitOptions]"
    ) -> Lease[None]:
        return await self._hold(permits, None, options).aacquire()

    def try_acquire(
        self, permits: int | None = None, **options: "Unpack[WaitOptions]"
    ) -> Lease[None] | None:
        """Like `acquire`, but `None` if it doesn't fit. The timeout is 0 unless you give one."""
        return self._try(permits, None, options)

    async def atry_acquire(
        self, permits: int | None = None, **options: "Unpack[WaitOptions]"
    ) -> Lease[None] | None:
        return await self._atry(permits, None, options)
