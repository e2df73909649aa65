"""What semaphores and rate limiters share: a status, limits to set, and their connections."""

from typing import Any

from .config import MAX_PERMITS, check_integer, check_text
from .connection import Client, connect
from .registry import LeaseRegistry, LockLostCallback
from .results import GroupStatus, SemaphoreStatus, status_from
from .target import Target
from .waiting import Steps, arun, run

MAX_LISTED = 10_000


class Limiter:
    def __init__(self, client: Client, on_lock_lost: LockLostCallback | None = None) -> None:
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
        return run(self._cleanup())

    async def acleanup(self) -> int:
        return await arun(self._cleanup())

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
        return run(self._change_limit(delta))

    async def achange_limit(self, delta: int) -> int:
        return await arun(self._change_limit(delta))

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

    def _encode(self, key: str) -> bytes:
        return key.encode(*self._connection.route.encoding)

    def _status(self, count: int) -> Steps[SemaphoreStatus]:
        check_integer("count", count, 1, MAX_LISTED)
        target, lease = self._target(), self._registry.visible()
        found = yield from target.ask("status", lambda client, key: client.details(key, count))
        status = status_from(found, target)
        target.meter.used(status.used_slots)
        if lease:
            owner = lease.identifier
            expiries = {holder.identifier: holder.expires_at for holder in status.holders}
            status.expires_at = expiries.get(owner)
            if owner not in expiries and status.holder_count > len(expiries):
                own = yield from target.ask("status", lambda on, key: on.lease_of(key, owner))
                status.expires_at = own["expires_at"] if own else None
            status.is_owner = status.expires_at is not None
        return status

    def _group_status(self, group: str) -> Steps[GroupStatus]:
        check_text("group", group)
        found = yield from self._target().ask("status", lambda on, key: on.group_status(key, group))
        return GroupStatus(**found)

    def _cleanup(self) -> Steps[int]:
        return self._target().ask("cleanup", lambda client, key: client.cleanup(key))

    def _set_limit(self, limit: int, only_if_unset: bool, group: str | None) -> Steps[bool]:
        check_integer("limit", limit, 0, MAX_PERMITS)
        ask = self._target().ask
        if not only_if_unset:
            yield from ask("setlimit", lambda client, key: client.set_limit(key, limit, group))
            return True
        if group is not None:
            raise ValueError("only_if_unset can't be used with a group")
        return (yield from ask("setlimit", lambda on, key: on.set_limit_if_unset(key, limit)))

    def _change_limit(self, delta: int) -> Steps[int]:
        check_integer("delta", delta, -MAX_PERMITS, MAX_PERMITS)
        return self._target().ask("incrlimit", lambda client, key: client.add_to_limit(key, delta))

    def _unset_limit(self, group: str | None) -> Steps[bool]:
        return self._target().ask("unsetlimit", lambda client, key: client.unset_limit(key, group))
