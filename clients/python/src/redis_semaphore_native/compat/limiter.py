"""What semaphores and rate limiters share: a status, limits to set, and their connections."""

from typing import Any

from ..connection import Source, connect
from ..limiter import Limiter as Plain
from ..target import Target
from ..waiting import Steps, arun, run
from .registry import LeaseRegistry, LockLostCallback
from .results import GroupStatus, SemaphoreStatus, holder_from, status_from


class Limiter:
    def __init__(self, client: Source, on_lock_lost: LockLostCallback | None = None) -> None:
        if on_lock_lost is not None and not callable(on_lock_lost):
            raise TypeError(f"on_lock_lost must be callable, not {on_lock_lost!r}")
        self._connection = connect(client)
        self._registry = LeaseRegistry(on_lock_lost)

    def status(self, count: int = 100) -> SemaphoreStatus:
        """The use across all clients, listing up to `count` holders and as many waiters."""
        return run(self._status(count))

    async def astatus(self, count: int = 100) -> SemaphoreStatus:
        return await arun(self._status(count))

    def group_status(self, group: str) -> GroupStatus:
        return run(self._group_status(group))

    async def agroup_status(self, group: str) -> GroupStatus:
        return await arun(self._group_status(group))

    def cleanup(self) -> int:
        """Purges lapsed leases, which count for nothing anyway, and returns how many."""
        return run(self._plain()._cleanup())

    async def acleanup(self) -> int:
        return await arun(self._plain()._cleanup())

    def set_limit(
        self, limit: int, *, only_if_unset: bool = False, group: str | None = None
    ) -> bool:
        """Stores a limit that overrides every caller's; 0 pauses. False if it was left as it is."""
        return run(self._set_limit(limit, only_if_unset, group))

    async def aset_limit(
        self, limit: int, *, only_if_unset: bool = False, group: str | None = None
    ) -> bool:
        return await arun(self._set_limit(limit, only_if_unset, group))

    def change_limit(self, delta: int) -> int:
        """Adds to the set limit, and returns the new one. It is never added twice."""
        return run(self._plain()._add_to_limit(delta))

    async def achange_limit(self, delta: int) -> int:
        return await arun(self._plain()._add_to_limit(delta))

    def unset_limit(self, *, group: str | None = None) -> bool:
        """Returns to the callers' own limits. False if none was set."""
        return run(self._unset_limit(group))

    async def aunset_limit(self, *, group: str | None = None) -> bool:
        return await arun(self._unset_limit(group))

    def close(self) -> None:
        """Closes the connections, once no lease or wait needs them. A later call opens new ones."""
        self._connection.close()

    async def aclose(self) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """Not even a shallow copy shares a lease."""
        return {**vars(self), "_registry": LeaseRegistry(self._registry.on_lock_lost)}

    def _target(self) -> Target:
        raise NotImplementedError

    def _plain(self) -> Plain:
        return Plain(self._target())

    def _encode(self, key: str) -> bytes:
        return key.encode(*self._connection.route.encoding)

    def _status(self, count: int) -> Steps[SemaphoreStatus]:
        plain, lease = self._plain(), self._registry.visible()
        status = status_from((yield from plain._details(count)), plain._target())
        plain._target().meter.used(status.used_slots)
        if lease:
            expiries = {holder.identifier: holder.expires_at for holder in status.holders}
            status.expires_at = expiries.get(lease.owner)
            if lease.owner not in expiries and status.holder_count > len(expiries):
                own = (yield from plain._standing(lease.owner)).lease
                status.expires_at = holder_from(own).expires_at if own else None
            status.is_owner = status.expires_at is not None
        return status

    def _group_status(self, group: str) -> Steps[GroupStatus]:
        found = yield from self._plain().group(group)._status()
        return GroupStatus(found.limit, found.used, found.waiters or 0)

    def _set_limit(self, limit: int, only_if_unset: bool, group: str | None) -> Steps[bool]:
        plain = self._plain()
        if only_if_unset and group is not None:
            raise ValueError("only_if_unset can't be used with a group")
        if only_if_unset:
            return (yield from plain._set_limit_if_unset(limit))
        yield from (plain if group is None else plain.group(group))._set_limit(limit)
        return True

    def _unset_limit(self, group: str | None) -> Steps[bool]:
        return (self._plain() if group is None else self._plain().group(group))._unset_limit()
