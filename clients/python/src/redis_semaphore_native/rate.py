"""A limit on the cost of all calls within any window."""

from typing import TYPE_CHECKING

from .config import MAX_PERMITS, Duration, check_integer, check_text, key_of, seconds
from .connection import Client
from .hold import Hold, WaitOptions
from .lease import Share
from .limiter import Limiter
from .metrics import Meter
from .target import LimiterSpec, Target

if TYPE_CHECKING:
    from typing_extensions import Unpack


class RateLimiter(Limiter):
    """Admits calls that cost at most `limit` in any `window`.

    A call counts for one window from its grant. Only a refund gives anything back.
    """

    def __init__(
        self,
        client: Client,
        name: str,
        limit: int,
        window: Duration,
        *,
        namespace: str = "semaphore",
        cluster_hash_tags: bool = False,
    ) -> None:
        check_text("name", name)
        check_integer("limit", limit, 1, MAX_PERMITS)
        super().__init__(client)
        key = self._encode(key_of(namespace, name, cluster_hash_tags))
        spec = LimiterSpec(key, "rate", limit, seconds("window", window))
        self._fixed = Target(self._connection, name, spec, Meter(name, namespace, limit))

    def hold(self, cost: int = 1, **options: "Unpack[WaitOptions]") -> Hold[None]:
        """For `with`, `async with` and `@`. The block's end gives nothing back."""
        check_integer("cost", cost, 1, MAX_PERMITS)
        return Hold(self, cost, False, options)

    def acquire(self, cost: int = 1, **options: "Unpack[WaitOptions]") -> Share:
        """Waits until a call of this cost fits. There is nothing to release."""
        with self._alone(cost, options) as lease:
            return lease[self]

    async def aacquire(self, cost: int = 1, **options: "Unpack[WaitOptions]") -> Share:
        async with self._alone(cost, options) as lease:
            return lease[self]

    def _alone(self, cost: int, options: WaitOptions) -> Hold[None]:
        hold = self.hold(cost, **options)
        if any(part.target.spec.kind != "rate" for part in hold._parts):
            raise ValueError("a semaphore needs a release: take it with hold(also=...)")
        return hold

    def _target(self) -> Target:
        return self._fixed
