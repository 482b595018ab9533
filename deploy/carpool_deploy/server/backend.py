"""What the local port needs from whatever answers requests."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from carpool.protocol.wire import RawRequest, Reply
from carpool.settings import Settings


@dataclass(frozen=True)
class Part:
    """A whole reply, or a piece of one. Only the first part's status and headers count."""

    status: int
    headers: dict[str, str]
    body: bytes
    last: bool

    @classmethod
    def of(cls, reply: Reply) -> "Part":
        return cls(reply.status, reply.headers, reply.body.encode(), reply.last)


Parts = AsyncGenerator[Part, None]


class Backend(Protocol):
    """`start`, `run` and `close` are called on the main thread; the rest on the HTTP thread."""

    settings: Settings
    name: str
    streams_uploads: bool
    """Whether `invoke` takes a data set that is still arriving."""

    def start(self) -> None:
        """Returns once the model is loaded."""

    def run(self, keep_going: Callable[[], bool]) -> None: ...

    def close(self) -> None: ...

    def check_room(self) -> None:
        """Raises `Overloaded` if it can tell at once that no request would be let in."""

    def invoke(self, raw: RawRequest) -> Parts:
        """Closing the generator early means that the caller has left."""

    async def status(self, topic: str, after: int = 0) -> Any:
        """See `carpool.status.read`."""

    async def disconnect(self) -> None:
        """Frees whatever belongs to the HTTP thread."""
