"""A `Hold` whose leases its semaphore's own methods and callback know of."""

from typing import Any

from .. import keeping
from .._native import Guard
from ..blocks import Entry
from ..hold import Hold
from ..lease import Lease, Slot
from ..request import Request
from ..waiting import Steps
from .registry import LeaseRegistry


class RegisteredHold(Hold[Slot]):
    def __init__(self, request: Request, registry: LeaseRegistry) -> None:
        super().__init__(request)
        self._registry = registry

    def _acquire(self, guard: Guard, is_async: bool) -> Steps[Lease[Slot]]:
        request, registry = self._request, self._registry
        record = registry.own_record()
        lease = yield from request.run(guard, request.timeout, registry.listener(is_async))
        if not isinstance(guard, Entry):
            record.explicit.add(lease)
            keeping.keep(lease)
        elif guard.is_paired:
            guard.lease = lease
            record.explicit.add(lease)
        else:
            registry.add(lease, record, is_unscoped=True)
        return lease

    def _unscoped_lease(self) -> Lease[Any] | None:
        return self._registry.to_release(self._request.target.name, only_unscoped=True)
