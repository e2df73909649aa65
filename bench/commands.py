"""What each semaphore sends in a lease's life. The scripts are the installed packages'."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import testbed
from redis_semaphore import lua_scripts

from .figures import FLOOR, MODULE, NPM, PY
from .wire import NUMBER, Exchange, client, command

# As long as a UUID, and the same for every subject, since memory and replication bytes follow it.
OWNER = f"{NUMBER}-0000-4000-8000-000000000000"
# The default of the module and of the PyPI peer.
USUAL_TTL_MS = 30_000
# For leases that must outlast a whole row.
HOUR_MS = 3_600_000
ROOMY = 1_000_000
LEASE_KINDS: dict[str, tuple[str, ...]] = {
    "plain": (),
    "weighted": ("PERMITS", "3"),
    "slotted": ("SLOT",),
}

ONE = rb":1\r\n"
INTEGER = rb":\d+\r\n"
OK = rb"\+OK\r\n"
GRANT = rb"\*1\d\r\n\$5\r\nowner\r\n\$36\r\n.{36}\r\n(?:\$\d+\r\n[a-z_]+\r\n(?:\*1\r\n)?:\d+\r\n)+"

_PY_SCRIPTS = (lua_scripts.ACQUIRE_SCRIPT, lua_scripts.REFRESH_SCRIPT, lua_scripts.RELEASE_SCRIPT)


@dataclass(frozen=True)
class Pair:
    acquire: Exchange
    refresh: Exchange
    release: Exchange


def name_of(label: str) -> str:
    return f"semaphore:{{{label}}}"


def module(name: str, *options: str, limit: int = ROOMY, ttl_ms: int = HOUR_MS) -> Pair:
    arguments = ("LIMIT", limit, "OWNER", OWNER, "TTL", ttl_ms)
    return Pair(
        command("SEM.ACQUIRE", name, *arguments, *options, reply=GRANT),
        command("SEM.REFRESH", name, OWNER, reply=INTEGER),
        command("SEM.RELEASE", name, OWNER, reply=ONE),
    )


def py_peer(name: str, limit: int = ROOMY, ttl_ms: int = HOUR_MS) -> Pair:
    """Its release is a script, then the three commands that wake a waiter."""
    owners, queue = f"{name}:owners", f"{name}:queue"
    acquire, refresh, release = map(_sha, _PY_SCRIPTS)
    arguments = (owners, f"{name}:fencing", OWNER, limit, ttl_ms, "")
    return Pair(
        command("EVALSHA", acquire, 2, *arguments, reply=rb"\*4\r\n" + ONE + INTEGER * 3),
        command("EVALSHA", refresh, 1, owners, OWNER, ttl_ms, "", reply=rb":\d\d+\r\n"),
        command("EVALSHA", release, 1, owners, OWNER, reply=ONE)
        + command("LPUSH", queue, 1, reply=INTEGER)
        + command("LTRIM", queue, 0, limit - 1, reply=OK)
        + command("PEXPIRE", queue, ttl_ms, reply=INTEGER),
    )


def npm_peer(name: str, limit: int = ROOMY, ttl_ms: int = HOUR_MS) -> Pair:
    arguments = (name, limit, OWNER, ttl_ms, _now_ms())
    return Pair(
        command("EVALSHA", _sha(_npm_script("acquire")), 1, *arguments, reply=ONE),
        command("EVALSHA", _sha(_npm_script("refresh")), 1, *arguments, reply=ONE),
        command("ZREM", name, OWNER, reply=ONE),
    )


def floor(name: str, limit: int = ROOMY, ttl_ms: int = HOUR_MS) -> Pair:
    """No semaphore, so no limit and no TTL: the least that keeping a set of owners can cost."""
    return Pair(
        command("ZADD", name, _now_ms(), OWNER, reply=ONE),
        command("ZADD", name, _now_ms() + 1, OWNER, reply=rb":0\r\n"),
        command("ZREM", name, OWNER, reply=ONE),
    )


SUBJECTS: dict[str, Callable[..., Pair]] = {
    MODULE: module,
    PY: py_peer,
    NPM: npm_peer,
    FLOOR: floor,
}


def load_scripts(server: testbed.Server) -> None:
    with client(server) as loader:
        for script in (*_PY_SCRIPTS, _npm_script("acquire"), _npm_script("refresh")):
            loader.script_load(script)


def _npm_script(action: str) -> str:
    """The package doesn't export its script, which is the one template literal in this file."""
    package = Path(__file__).parent / "drivers/node_modules/redis-semaphore"
    _, script, _ = (package / f"lib/semaphore/{action}/lua.js").read_text().split("`")
    return script


def _sha(script: str) -> str:
    return hashlib.sha1(script.encode()).hexdigest()


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
