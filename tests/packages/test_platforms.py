"""The Linux packages of a release, each with a job outside the checkout. ARM runs under qemu.

`make test-platforms` builds them first.
"""

import json
import re
import subprocess
import zipfile
from pathlib import Path

import pytest
import testbed

DIST = testbed.ROOT / "target/tmp/platforms"
ARM = testbed.ROOT / ".tools/arm64"
WITH_QEMU = ["qemu-aarch64", "-L", str(ARM)]
JOBS = {
    "python3": (
        "-c",
        "import sys; from redis_semaphore_native import Client\n"
        "with Client(sys.argv[1]).mutex('job') as lease: print(lease.token)",
    ),
    "node": (
        "-e",
        "new (require('redis-semaphore-native').Client)(process.argv[1])"
        ".mutex('job').hold((lease) => console.log(`${lease.token}`))",
    ),
}


def run(*command):
    return subprocess.check_output(command, text=True, timeout=300)


@pytest.mark.parametrize("cpu", ["x86_64", "aarch64"])
def test_each_package_needs_no_more_than_glibc_2_28_and_runs_a_job(cpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dist, is_arm = DIST / cpu, cpu == "aarch64"
    [archive], [deb], [wheel] = map(dist.glob, ["redis-semaphore-*.tar.gz", "*.deb", "*.whl"])
    run("tar", "-xf", archive, "--strip-components=1")
    run("dpkg-deb", "-x", deb, "deb")
    zipfile.ZipFile(wheel).extractall()
    npm_cpu, deb_cpu = ("arm64", "arm64") if is_arm else ("x64", "amd64")
    Path("package.json").write_text("{}")
    run("npm", "install", "--offline", "--force", "--ignore-scripts", *dist.glob("*.tgz"))
    assert Path(f"node_modules/redis-semaphore-native-linux-{npm_cpu}-gnu").is_dir()
    assert run("dpkg-deb", "-f", deb, "Architecture").strip() == deb_cpu
    assert f"manylinux_2_28_{cpu}" in wheel.name

    binaries = [file for name in ("*.so", "*.node", "redis-sem") for file in tmp_path.rglob(name)]
    binaries = [file for file in binaries if file.is_file() and file.read_bytes()[:4] == b"\x7fELF"]
    assert len(binaries) == 6
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", run("readelf", "-V", *binaries)))) <= 28

    machine, programs = (WITH_QEMU, f"{ARM}/usr/bin/") if is_arm else ([], "")
    in_its_place = [
        "sh",
        "-c",
        f'shift; exec {" ".join(machine)} {programs}redis-server "$@"',
        "sh",
    ]
    launch = {"module": False, "wrapper": in_its_place if is_arm else []}
    for cli, library in [
        ("redis-sem", "."),
        ("deb/usr/bin/redis-sem", "deb/usr/lib/redis/modules"),
    ]:
        config = [
            f"loadmodule {tmp_path / library}/libredis_semaphore.so",
            "ignore-warnings ARM64-COW-BUG",
        ]
        with testbed.server(*config, **launch) as server:
            sem = [*machine, tmp_path / cli, "--url", server.url]
            lease = json.loads(run(*sem, "acquire", "job", "--ttl", "1m", "--json"))
            run(*sem, "release", "job", lease["owner"])
            # `run` adopts its job's orphans, for which qemu lacks the system call.
            assert is_arm or run(*sem, "run", "job", "--", "printenv", "SEM_NAME") == "job\n"
            tokens = [lease["token"]]
            tokens += [
                int(run(*machine, programs + name, *code, server.url))
                for name, code in JOBS.items()
            ]
            assert 0 < tokens[0] < tokens[1] < tokens[2]
