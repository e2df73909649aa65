"""Real servers on loopback for Python tests and benchmarks, started by the Rust harness.

    with testbed.server("maxmemory 10mb") as server, testbed.proxy(server.port) as proxy:
        client = redis.Redis(testbed.HOST, proxy.port)

`make testbed` builds the harness. REDIS_SERVER chooses the server and SEMAPHORE_MODULE the
library. Leaving a block stops its servers, and raises if one crashed or the module panicked.
"""

import atexit
import functools
import random
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

HOST = "127.0.0.1"
ROOT = Path(__file__).resolve().parents[3]
TIMEOUT_S = 60.0

T = TypeVar("T")


@dataclass(frozen=True)
class Endpoint:
    port: int

    @property
    def url(self) -> str:
        return f"redis://{HOST}:{self.port}"


class Server(Endpoint):
    @property
    def pid(self) -> int:
        return int(_ask("pid", self.port)[0])

    @property
    def dir(self) -> Path:
        return Path(_ask("dir", self.port)[0])

    def log(self) -> str:
        return (self.dir / "server.log").read_text(errors="replace")

    def kill(self) -> None:
        """`kill -9`."""
        _ask("kill", self.port)

    def restart(self) -> None:
        """Starts a stopped server again, with the same port, folder and redis.conf."""
        _ask("restart", self.port)

    def freeze(self) -> None:
        _ask("freeze", self.port)

    def thaw(self) -> None:
        _ask("thaw", self.port)

    def follow(self, primary: "Server") -> None:
        """Makes this server a replica of `primary`, and waits until writes flow."""
        _ask("follow", self.port, primary.port)

    def catch_up(self, primary: "Server") -> None:
        """Waits until this replica has applied all that `primary` has written so far."""
        _ask("catch-up", self.port, primary.port)


class Proxy(Endpoint):
    def hang(self) -> None:
        """Keeps connections open but lets nothing through, like a partition."""
        _ask("hang", self.port)

    def delay(self, round_trip_ms: int) -> None:
        _ask("delay", self.port, round_trip_ms)

    def hold_replies(self) -> None:
        """Lets requests through and holds up their replies."""
        _ask("hold-replies", self.port)

    def resume(self) -> None:
        """Delivers what was held up, and relays as usual."""
        _ask("resume", self.port)

    def sever(self) -> None:
        """Closes the open connections; what was held up on them is lost."""
        _ask("sever", self.port)


@dataclass(frozen=True)
class Sentinels:
    SERVICE: ClassVar[str] = "semaphores"

    nodes: list[Server]
    sentinels: list[Server]

    def primary(self) -> Server:
        """The node that all Sentinels name as the primary, once they agree."""
        return self.nodes[int(_ask("primary", self.nodes[0].port)[0])]

    def successor_of(self, old: Server) -> Server:
        """Waits until the Sentinels have replaced `old`."""
        return wait_until("a failover", lambda: new if (new := self.primary()) != old else None)


@dataclass(frozen=True)
class Cluster:
    nodes: list[Server]

    def primary_of(self, key: str) -> Server:
        """The running node that serves this key, once one does. No node may be frozen."""
        return self.nodes[int(_ask("primary", self.nodes[0].port, key)[0])]


@contextmanager
def server(*config: str, module: bool = True, wrapper: Sequence[str] = ()) -> Iterator[Server]:
    """A server with these lines of redis.conf, run under the program `wrapper` if there is one."""
    settings = [*_named("config", config), *_named("wrapper", wrapper)]
    with _running("server" if module else "bare", *settings) as [port]:
        yield Server(port)


@contextmanager
def server_on_slow_disk(*config: str, wrapper: Sequence[str] = ()) -> Iterator[Server]:
    """The same, with a disk whose every sync takes 2 ms longer."""
    with _running("shimmed", *_named("config", config), *_named("wrapper", wrapper)) as [port]:
        _ask("slow-disk", port)
        yield Server(port)


@contextmanager
def sentinels(*config: str) -> Iterator[Sentinels]:
    """A primary (the first node) and two replicas, under three Sentinels."""
    with _running("sentinels", *_named("config", config)) as ports:
        servers = [Server(port) for port in ports]
        yield Sentinels(nodes=servers[:3], sentinels=servers[3:])


@contextmanager
def cluster(*config: str) -> Iterator[Cluster]:
    """Three primaries, then their replicas in the same order."""
    with _running("cluster", *_named("config", config)) as ports:
        yield Cluster([Server(port) for port in ports])


@contextmanager
def reserved_port() -> Iterator[int]:
    """A port for another program. As in the harness, a UDP socket keeps other tests away."""
    for port in random.sample(range(12_000, 32_000), 1000):
        with socket.socket(type=socket.SOCK_DGRAM) as claim:
            try:
                claim.bind((HOST, port))
                socket.create_server((HOST, port)).close()
            except OSError:
                continue
            yield port
            return
    raise OSError("no free port")


@contextmanager
def proxy(target_port: int) -> Iterator[Proxy]:
    """A TCP relay to a local port, whose traffic a test can hold up or cut."""
    with _running("proxy", target_port) as [port]:
        yield Proxy(port)


def cli_path() -> Path:
    """The `redis-cli` that came with the server."""
    return Path(_ask("path", "cli")[0])


def module_path() -> Path:
    return Path(_ask("path", "module")[0])


def wait_until(what: str, probe: Callable[[], T | None], timeout_s: float = TIMEOUT_S) -> T:
    """Polls until `probe` gives something true, and returns that."""
    started = time.monotonic()
    while not (found := probe()):
        elapsed = time.monotonic() - started
        if elapsed > timeout_s:
            raise TimeoutError(f"gave up waiting: {what}")
        time.sleep(min(max(elapsed / 10, 0.001), 0.05))
    return found


def _named(name: str, values: Sequence[str]) -> list[str]:
    return [f"{name}={value}" for value in values]


@contextmanager
def _running(kind: str, *settings: object) -> Iterator[list[int]]:
    ports = [int(port) for port in _ask("start", kind, *settings)]
    try:
        yield ports
    finally:
        _ask("stop", ports[0])


@functools.cache
def _harness() -> "subprocess.Popen[str]":
    program = ROOT / "target/debug/testbed"
    if not program.exists():
        raise FileNotFoundError(f"{program} is missing: `make testbed` builds it")
    # In a session of its own it outlives a Ctrl-C, and cleans up when its input closes.
    process = subprocess.Popen(
        [program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    atexit.register(process.communicate, timeout=TIMEOUT_S)
    return process


_one_request_at_a_time = threading.Lock()


def _ask(*request: object) -> list[str]:
    words = [str(word) for word in request]
    if any("\t" in word or "\n" in word for word in words):
        raise ValueError(f"the harness takes no tabs or line breaks: {words}")
    with _one_request_at_a_time:
        harness = _harness()
        assert harness.stdin and harness.stdout
        print(*words, sep="\t", file=harness.stdin, flush=True)
        status, *answer = str(harness.stdout.readline()).rstrip("\n").split("\t")
    if status != "ok":
        raise RuntimeError(f"the harness failed at {words}; its reason is on standard error")
    return answer
