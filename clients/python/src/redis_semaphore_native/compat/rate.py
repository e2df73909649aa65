"""A limit on the cost of all calls within any window."""

from typing import TYPE_CHECKING

from ..checks import MAX_PERMITS, Duration, check_integer, check_text, seconds
from ..connection import Source
from ..hold import Hold
from ..lease import Share
from ..metrics import Meter
from ..request import Request, WaitOptions
from ..target import Target
from .config import key_of
from .limiter import Limiter

if TYPE_CHECKING:
    from typing_extensions import Unpack


class RateLimiter(Limiter):
    """Admits calls that cost at most `limit` in any `window`.

    A call counts for one window from its grant. Only a settlement or a refund gives anything back.
    """

    def __init__(
        self,
        client: Source,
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
        meter, window = Meter(name, namespace, limit), seconds("window", window)
        self._fixed = Target(self._connection, name, key, meter, "rate", limit, window)

    def hold(self, cost: int = 1, **options: "Unpack[WaitOptions]") -> Hold[None]:
        """For `with`, `async with` and `@`. The block's end gives nothing back."""
        return Hold(Request(self._fixed, cost, False, options))

    def acquire(self, cost: int = 1, **options: "Unpack[WaitOptions]") -> Share:
        """Waits until a call of this cost fits. There is nothing to release."""
        return self._alone(cost, options).acquire()[self]

    async def aacquire(self, cost: int = 1, **options: "Unpack[WaitOptions]") -> Share:
        return (await self._alone(cost, options).aacquire())[self]

    def _alone(self, cost: int, options: WaitOptions) -> Hold[None]:
        hold = self.hold(cost, **options)
        if hold._request.has_lease:
            raise ValueError("a semaphore needs a release: take it with hold(also=...)")
        return hold

    def _target(self) -> Target:
        return self._fixed
