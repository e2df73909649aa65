"""Three members of etcd on loopback, and its lock as etcd's own client takes it."""

import asyncio
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import aetcd  # type: ignore[import-untyped]
import testbed

PROGRAM = testbed.ROOT / ".tools/etcd/bin/etcd"
MEMBERS = 3


@dataclass(frozen=True)
class Member:
    process: "subprocess.Popen[bytes]"
    port: int

    def client(self) -> aetcd.Client:
        return aetcd.Client(testbed.HOST, self.port, timeout=1)


@contextmanager
def cluster() -> Iterator[list[Member]]:
    """With etcd's default settings. The leader comes first."""
    with ExitStack() as stack:
        ports = [(_free_port(), _free_port()) for _ in range(MEMBERS)]
        peers = ",".join(f"m{port}={_url(peer_port)}" for port, peer_port in ports)
        members = []
        for port, peer_port in ports:
            options = {
                "name": f"m{port}",
                "data-dir": stack.enter_context(tempfile.TemporaryDirectory()),
                "listen-client-urls": _url(port),
                "advertise-client-urls": _url(port),
                "listen-peer-urls": _url(peer_port),
                "initial-advertise-peer-urls": _url(peer_port),
                "initial-cluster": peers,
            }
            program = [str(PROGRAM), *(f"--{name}={value}" for name, value in options.items())]
            process = stack.enter_context(subprocess.Popen(program, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            members.append(Member(process, port))
        leader = testbed.wait_until("etcd has a leader", lambda: asyncio.run(_leader(members[0])))
        yield sorted(members, key=lambda member: f"m{member.port}" != leader)


async def lock(client: aetcd.Client, key: bytes, lease: int) -> bool:
    """One transaction, which puts the key unless it is there."""
    succeeded, _ = await client.transaction(
        compare=[client.transactions.create(key) == 0],
        success=[client.transactions.put(key, b"", lease=lease)],
        failure=[],
    )
    return bool(succeeded)


async def _leader(member: Member) -> str | None:
    try:
        async with member.client() as client:
            leader = (await client.status()).leader
            return str(leader.name) if leader else None
    except aetcd.ClientError:
        return None


def _free_port() -> int:
    with socket.create_server((testbed.HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _url(port: int) -> str:
    return f"http://{testbed.HOST}:{port}"
