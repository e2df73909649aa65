"""What semaphores and rate limiters share: their status, and what an operator can do to them."""

from . import rust
from .checks import (
    MAX_LISTED,
    MAX_PERMITS,
    Duration,
    check_integer,
    check_text,
    seconds,
    seconds_or_none,
)
from .status import Details, GroupUse, Standing, Status, nested
from .target import Target
from .waiting import Steps, both_forms


class Limiter:
    """Each method that asks the server also has an async form, which starts with `a`."""

    def __init__(self, target: Target) -> None:
        self._fixed = target

    @property
    def name(self) -> str:
        return self._fixed.name

    def group(self, id: str) -> "Group":
        """One tenant, to inspect it, pause it or set its limit. Callers join it with `group=`."""
        check_text("id", id)
        return Group(self._fixed, id)

    def _target(self) -> Target:
        return self._fixed

    def _status(self) -> Steps[Status]:
        """The limit and how much of it is in use."""
        return Status(**(yield from self._fixed.perform("status")))

    def _details(self, count: int = 100) -> Steps[Details]:
        """The status, with up to `count` holders and as many waiters."""
        check_integer("count", count, 1, MAX_LISTED)
        return Details(**nested((yield from self._fixed.perform("details", count=count))))

    def _standing(self, owner: str) -> Steps[Standing]:
        """The status, with one owner's lease or place in the queue."""
        check_text("owner", owner)
        return Standing(**nested((yield from self._fixed.perform("standing", owner=owner))))

    def _check(self, owner: str, token: int) -> Steps[bool]:
        """Whether the lease with this owner and token is live."""
        check_text("owner", owner)
        check_integer("token", token, 0, 2**53)
        return self._fixed.perform("check", owner=owner, token=token)

    def _refresh(self, owner: str, ttl: Duration | None = None) -> Steps[bool]:
        """Restarts a lease that no `Lease` keeps alive, and says whether it was still live."""
        check_text("owner", owner)
        return self._fixed.perform("refresh", owner=owner, ttl=rust.ms(seconds_or_none("ttl", ttl)))

    def _set_limit(self, limit: int) -> Steps[None]:
        """Sets a lasting limit over every caller's own. Lowering it evicts nobody."""
        check_integer("limit", limit, 0, MAX_PERMITS)
        return self._fixed.perform("set_limit", limit=limit)

    def _set_limit_if_unset(self, limit: int) -> Steps[bool]:
        """Sets a lasting limit unless one is set, and says whether it did."""
        check_integer("limit", limit, 0, MAX_PERMITS)
        return self._fixed.perform("set_limit_if_unset", limit=limit)

    def _add_to_limit(self, delta: int) -> Steps[int]:
        """Adds to the set limit, and returns the result. It is never added twice."""
        check_integer("delta", delta, -MAX_PERMITS, MAX_PERMITS)
        return self._fixed.perform("add_to_limit", delta=delta)

    def _unset_limit(self) -> Steps[bool]:
        """Returns to the callers' own limits, and says whether one was set."""
        return self._fixed.perform("unset_limit")

    def _pause(self, length: Duration) -> Steps[float]:
        """Grants nothing for that long. It never shortens a pause, and returns what is left."""
        return self._fixed.perform("pause", length=rust.ms(seconds("length", length, 0)))

    def _resume(self) -> Steps[None]:
        """Ends a pause."""
        return self._fixed.perform("resume")

    def _revoke(self, owner: str) -> Steps[bool]:
        """Asks a holder to leave, and says whether it held. Nobody gets in until it has left."""
        check_text("owner", owner)
        return self._fixed.perform("revoke", owner=owner)

    def _evict(self, owner: str, timeout: Duration | None = None) -> Steps[bool]:
        """Revokes, and waits until the holder has left. It says whether the owner held."""
        check_text("owner", owner)
        return self._fixed.perform(
            "evict", owner=owner, timeout=rust.ms(seconds_or_none("timeout", timeout, 0))
        )

    def _force_release(self, owner: str) -> Steps[bool]:
        """Ends a lease or a wait at once. The next holder may start while this one still works."""
        check_text("owner", owner)
        return self._fixed.perform("force_release", owner=owner)

    def _cleanup(self) -> Steps[int]:
        """Purges lapsed leases, which count for nothing anyway, and returns how many."""
        return self._fixed.perform("cleanup")

    def _reset(self) -> Steps[int]:
        """Ends every lease, wait and pause, empties the windows, and counts the ended leases."""
        return self._fixed.perform("reset")

    status, astatus = both_forms(_status)
    details, adetails = both_forms(_details)
    standing, astanding = both_forms(_standing)
    check, acheck = both_forms(_check)
    refresh, arefresh = both_forms(_refresh)
    set_limit, aset_limit = both_forms(_set_limit)
    set_limit_if_unset, aset_limit_if_unset = both_forms(_set_limit_if_unset)
    add_to_limit, aadd_to_limit = both_forms(_add_to_limit)
    unset_limit, aunset_limit = both_forms(_unset_limit)
    pause, apause = both_forms(_pause)
    resume, aresume = both_forms(_resume)
    revoke, arevoke = both_forms(_revoke)
    evict, aevict = both_forms(_evict)
    force_release, aforce_release = both_forms(_force_release)
    cleanup, acleanup = both_forms(_cleanup)
    reset, areset = both_forms(_reset)


class Group:
    """One tenant of a semaphore or a rate limiter."""

    def __init__(self, target: Target, id: str) -> None:
        self._target, self.id = target, id

    def _status(self) -> Steps[GroupUse]:
        """The group's limit and use."""
        return GroupUse(**nested((yield from self._target.perform("status", group=self.id))))

    def _set_limit(self, limit: int) -> Steps[None]:
        """Sets a lasting limit over its callers' own. 0 shuts the group out."""
        check_integer("limit", limit, 0, MAX_PERMITS)
        return self._target.perform("set_limit", limit=limit, group=self.id)

    def _unset_limit(self) -> Steps[bool]:
        """Returns to its callers' own limits, and says whether one was set."""
        return self._target.perform("unset_limit", group=self.id)

    def _pause(self, length: Duration) -> Steps[float]:
        """Grants this group nothing for that long, and returns what is left of its pause."""
        return self._target.perform(
            "pause", length=rust.ms(seconds("length", length, 0)), group=self.id
        )

    def _resume(self) -> Steps[None]:
        """Ends the group's pause."""
        return self._target.perform("resume", group=self.id)

    status, astatus = both_forms(_status)
    set_limit, aset_limit = both_forms(_set_limit)
    unset_limit, aunset_limit = both_forms(_unset_limit)
    pause, apause = both_forms(_pause)
    resume, aresume = both_forms(_resume)
