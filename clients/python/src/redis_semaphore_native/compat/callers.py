"""Who is calling: a thread or a task, in one context.

A pool's thread serves many callers, each in a copy of its own context. Child tasks and
`asyncio.to_thread` inherit the context, and with it the callers that started them.
"""

import weakref
from contextvars import ContextVar

from .. import keeping

# The lineage is cut off here, so that tasks which start each other for ever can't grow it without
# bound.
MOST_ANCESTORS = 8


class Caller:
    def __init__(self, runner: object) -> None:
        self.runner = weakref.ref(runner)


_lineage: ContextVar[tuple[Caller, ...]] = ContextVar("redis_semaphore_callers", default=())


def lineage() -> tuple[Caller, ...]:
    """This caller, and then those that started it."""
    runner, known = keeping.runner(), _lineage.get()
    if not known or known[0].runner() is not runner:
        known = (Caller(runner), *known[:MOST_ANCESTORS])
        _lineage.set(known)
    return known
