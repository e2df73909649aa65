"""What one acquire asks for, and the acquire itself."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

from . import metrics, reporter, rust
from ._native import Guard, PendingCall, Permit, monotonic
from .checks import (
    MAX_PERMITS,
    Duration,
    check_integer,
    check_permits,
    check_priority,
    check_text,
    seconds,
    seconds_or_none,
)
from .errors import AcquireTimeoutError, GraceError, UnavailableError
from .lease import Lease, Part
from .target import Named, Target
from .waiting import FOREVER, Steps


class WaitOptions(TypedDict, total=False):
    timeout: Duration | None
    """The longest wait: `None` is forever, and 0 tries once."""
    priority: int
    """Higher is served first."""
    seniority: Duration | None
    """Queue as though it had already waited this long."""
    group: str | None
    """The tenant. The next turn goes to the group with the fewest permits for its weight."""
    group_limit: int | None
    """Enter only if the group would then use at most this many permits."""
    group_weight: int | None
    """The group's share while others wait too, from 1 to 1,000."""
    max_waiters: int | None
    """Be refused at once if this many of the group wait for the first name already."""
    also: Mapping[Any, int] | Iterable[Named | Mapping[str, Any]]
    """Further semaphores and rate limiters to take at the same instant, or their permits."""
    label: str | None
    """Ends the owner id, so that a status shows which job holds."""
    owner: str | None
    """The lease's id, in place of `host:pid:random`. It takes over a lease with the same id."""
    new_owner: str | None
    """Like `owner`, but fails if that owner already holds or waits."""
    bind: bool
    """Tie the lease to the connection, so that a crash frees it at once."""
    persist: bool
    """Take a lease that never lapses, and that stays if the process ends without releasing it."""


_TEXTS = ("group", "label", "owner", "new_owner")
_NUMBERS = {
    "group_limit": (1, MAX_PERMITS),
    "group_weight": (1, 1000),
    "max_waiters": (0, MAX_PERMITS),
}


class Request:
    """It is checked once, and can be run any number of times."""

    def __init__(
        self, target: Target, permits: int | None, slot: bool | None, options: WaitOptions
    ) -> None:
        if unknown := options.keys() - WaitOptions.__optional_keys__:
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        self.target, self.group = target, options.get("group")
        self.parts = [_part(target, permits, slot), *_further(options.get("also", ()))]
        if {part.target.connection for part in self.parts} != {target.connection}:
            raise ValueError("the limits of one wait must be made with the same client or URL")
        self.has_lease = {part.target.kind for part in self.parts} != {"rate"}
        self.timeout = seconds_or_none("timeout", options.get("timeout", target.timeout), 0)
        self._options = rust.dump(_for_rust(self.parts, {"priority": target.priority, **options}))

    def run(
        self,
        guard: Guard,
        timeout: float | None,
        on_loss: Callable[[Lease[Any]], None] | None = None,
    ) -> Steps[Lease[Any]]:
        """After any exception, the caller must call `guard.give_back()`, which undoes any grant."""
        reporter.start()
        is_metered = metrics.are_on()
        call = self.target.connection.native().acquire(self._options, rust.ms(timeout), is_metered)
        guard.protect(call)
        if is_metered:
            return (yield from self._run_metered(call, timeout, on_loss))
        yield call, FOREVER
        return self._take(call, timeout, on_loss)

    def _run_metered(
        self,
        call: PendingCall[Permit],
        timeout: float | None,
        on_loss: Callable[[Lease[Any]], None] | None,
    ) -> Steps[Lease[Any]]:
        meter, started, waited = self.target.meter, monotonic(), None
        yield call, FOREVER
        if not call.is_done:
            with meter.waiting():
                yield call, FOREVER
            waited = monotonic() - started
        try:
            lease = self._take(call, timeout, on_loss)
        except AcquireTimeoutError as error:
            if timeout:
                meter.outcome("timeout", monotonic() - started)
            elif not isinstance(error, UnavailableError):
                meter.outcome("grace" if isinstance(error, GraceError) else "busy", None)
            raise
        meter.outcome("success", waited)
        meter.used(lease._used)
        return lease

    def _take(
        self,
        call: PendingCall[Permit],
        timeout: float | None,
        on_loss: Callable[[Lease[Any]], None] | None,
    ) -> Lease[Any]:
        try:
            permit = self.target.result("acquire", call)
        except AcquireTimeoutError as error:
            names = " and ".join(repr(part.target.name) for part in self.parts)
            within = "" if timeout is None else f" within {timeout} s"
            error.args = (f"{names} was not acquired{within}: {error}",)
            raise
        lease: Lease[Any] = Lease(permit, self.parts, on_loss)
        lease._group = self.group
        if self.has_lease:
            reporter.watch(lease)
        return lease


def _part(target: Target, permits: int | None, slot: bool | None) -> Part:
    is_weighted = permits is not None or target.permits != 1
    permits = target.permits if permits is None else permits
    slot = target.slot if slot is None else bool(slot)
    if target.kind == "rate":
        check_integer("cost", permits, 0, MAX_PERMITS)
    else:
        check_permits(permits, slot)
    return Part(target, permits, slot, is_weighted)


def _further(also: Mapping[Any, int] | Iterable[Named | Mapping[str, Any]]) -> list[Part]:
    parts = []
    for each in also:
        if isinstance(also, Mapping):
            given: Mapping[str, Any] = {"of": each, "permits": also[each]}
        else:
            given = each if isinstance(each, Mapping) else {"of": each}
        of: Any = given.get("of")
        if not hasattr(of, "_target") or given.keys() - {"of", "permits", "slot"}:
            expected = "semaphores and rate limiters, or dicts of of, permits and slot"
            raise TypeError(f"also takes {expected}; not {each!r}")
        parts.append(_part(of._target(), given.get("permits"), given.get("slot")))
    return parts


def _for_rust(parts: list[Part], options: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {"parts": [_part_for_rust(part) for part in parts]}
    for option, value in options.items():
        if value is None or option in ("timeout", "also"):
            continue
        if option in _TEXTS:
            check_text(option, value)
        elif option in _NUMBERS:
            check_integer(option, value, *_NUMBERS[option])
            if option != "max_waiters" and options.get("group") is None:
                raise ValueError(f"{option} needs a group")
        elif option == "priority":
            check_priority(value)
        elif option == "seniority":
            value = rust.ms(seconds(option, value, 0))
        else:
            value = bool(value)
        fields[option] = value
    return fields


def _part_for_rust(part: Part) -> dict[str, Any]:
    # Without a number, an owner that holds already keeps its permits.
    return {
        **part.target.part,
        "permits": part.permits if part.is_weighted else None,
        "slot": part.slot,
    }
