"""Each package and each way to install, used away from the checkout as docs/start/install.md says.

`make test-packages` builds the packages first.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import testbed

ROOT = testbed.ROOT
DIST = ROOT / "target/tmp/dist"
DEBIAN = ROOT / ".tools/debian-redis"
[VERSION] = re.findall(r'^version = "(.*)"', (ROOT / "Cargo.toml").read_text(), flags=re.M)
MANUAL = (ROOT / "docs/start/install.md").read_text()
USERS = re.findall(r"^user .*", (ROOT / "docs/operating/servers.md").read_text(), flags=re.M)
LIBRARY = "libredis_semaphore.so"

needs_debian = pytest.mark.skipif(not DEBIAN.exists(), reason="needs Debian or Ubuntu")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MAKEFLAGS", raising=False)


def run(*command, **options):
    done = subprocess.run(command, text=True, capture_output=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def package(pattern):
    [found] = DIST.glob(pattern)
    assert VERSION in found.name
    return found


def make(*arguments, **options):
    """Runs a target on what is built already."""
    built = ["-o", "build", "-o", "build-cli", "PROFILE=dev"]
    return run("make", "--no-print-directory", "-C", ROOT, *built, *arguments, **options)


def staged(stage, config):
    """The lines of a redis.conf, with the module's path moved into the staged tree."""
    return re.sub(
        r'^loadmodule "?([^"\s]+)"?', rf"loadmodule {stage}\1", config, flags=re.M
    ).splitlines()


def assert_runs_a_job(cli, *config, **launch):
    with testbed.server(*config, module=False, **launch) as server:
        job = ["run", "job", "--timeout", "30s", "--", "printenv", "SEM_NAME"]
        assert run(cli, "--url", server.url, *job) == "job\n"


def test_every_package_has_its_checksum():
    checked = run("shasum", "-c", "SHA256SUMS", cwd=DIST).splitlines()
    packages = [path.name for path in DIST.iterdir() if path.name != "SHA256SUMS"]
    assert sorted(checked) == sorted(f"{name}: OK" for name in packages)


def test_the_archive_is_enough_to_run_a_job(tmp_path):
    run("tar", "-xf", package("redis-semaphore-*.tar.gz"))
    [folder] = tmp_path.iterdir()
    example = (folder / "redis.conf.example").read_text()
    config = re.sub(r"^loadmodule \S+", f"loadmodule {folder / LIBRARY}", example, flags=re.M)
    assert_runs_a_job(folder / "redis-sem", *config.splitlines())
    assert run(folder / "redis-sem", "--version").split() == ["redis-sem", VERSION]
    assert "alert:" in (folder / "alerts.yml").read_text()


def assert_debians_service_runs(stage, line, cli):
    [unit] = DEBIAN.glob("**/systemd/system/redis-server.service")
    [executable] = re.findall(r"^ExecPaths=(.*)", unit.read_text(), flags=re.M)
    assert any(Path(shlex.split(line)[1]).is_relative_to(path) for path in executable.split())

    # The service's own folders are the harness's here.
    config = (DEBIAN / "etc/redis/redis.conf").read_text()
    config = re.sub(r"^(#|daemonize|pidfile|logfile|dir ).*", "", config, flags=re.M)
    in_its_place = ["sh", "-c", 'shift; exec "$0" "$@"', str(DEBIAN / "usr/bin/redis-server")]
    assert_runs_a_job(cli, *staged(stage, f"{config}\n{line}"), wrapper=in_its_place)


@needs_debian
def test_the_deb_works_with_debians_server_config_and_unit(tmp_path):
    deb = package("*.deb")
    run("dpkg-deb", "-x", deb, tmp_path)
    [line] = re.findall(r"loadmodule .*", run("dpkg-deb", "-f", deb, "Description"))
    assert line in MANUAL
    assert_debians_service_runs(tmp_path, line, tmp_path / "usr/bin/redis-sem")
    assert "Inst redis-semaphore" in run("apt-get", "--simulate", "--reinstall", "install", deb)
    assert "libc6 (>= " in run("dpkg-deb", "-f", deb, "Depends")


@needs_debian
def test_the_deb_has_the_manual_and_completions_and_only_root_may_change_it(tmp_path):
    run("dpkg-deb", "-x", package("*.deb"), tmp_path)
    for page in ["redis-sem", "redis-sem-run"]:
        assert ".SH SYNOPSIS" in run("zcat", f"usr/share/man/man1/{page}.1.gz")
    load = "source usr/share/bash-completion/completions/redis-sem; complete -p redis-sem"
    assert "-F _redis" in run("bash", "-c", load)
    assert Path("usr/share/zsh/vendor-completions/_redis-sem").read_text().startswith("#compdef")
    assert "complete -c redis-sem" in run(
        "cat", "usr/share/fish/vendor_completions.d/redis-sem.fish"
    )
    for entry in run("dpkg-deb", "-c", package("*.deb")).splitlines():
        assert re.match(r"([d-]rwxr-xr-x|-rw-r--r--) root/root", entry), entry


@needs_debian
def test_the_deb_warns_of_older_copies_that_would_stay_in_use(tmp_path):
    run("dpkg-deb", "--control", package("*.deb"))

    def warnings():
        script = ["DEBIAN/postinst", "configure"]
        return subprocess.check_output(
            script, stderr=subprocess.STDOUT, text=True, env={"DPKG_ROOT": str(tmp_path)}
        )

    (tmp_path / "etc/redis").mkdir(parents=True)
    config = tmp_path / "etc/redis/redis.conf"
    config.write_text(f"loadmodule /usr/lib/redis/modules/{LIBRARY}\n")
    assert warnings() == ""
    make("install", f"DESTDIR={tmp_path}", "MODULEDIR=/usr/local/lib/redis/modules")
    config.write_text(f"loadmodule /usr/local/lib/redis/modules/{LIBRARY}\n")
    assert re.search(
        r"bin/redis-sem is not.*\n.*\.so is not.*\n.*redis.conf:loadmodule", warnings()
    )


def test_the_source_distribution_has_a_readme_and_every_crate_that_it_needs():
    run("tar", "-xf", package("redis_semaphore_native-*.tar.gz"), "--strip-components=1")
    assert "Client(" in Path("PKG-INFO").read_text()
    crates = run("cargo", "tree", "--offline", "-p", "redis-semaphore-python", "-e", "normal")
    assert "redis-semaphore-core" in crates


@needs_debian
def test_make_install_ends_with_a_line_that_works_under_debians_unit(tmp_path):
    line = make("install", f"DESTDIR={tmp_path}").splitlines()[-1]
    assert_debians_service_runs(tmp_path, line, tmp_path / "usr/local/bin/redis-sem")


def test_make_install_keeps_to_another_prefix_even_one_with_a_space(tmp_path):
    prefix = tmp_path / "my programs"
    line = make("install", f"PREFIX={prefix}").splitlines()[-1]
    assert line == f'loadmodule "{prefix}/lib/redis/modules/{LIBRARY}"'
    assert make("install", f"PREFIX={prefix}").splitlines()[-1] == line
    example = (prefix / "share/doc/redis-semaphore/redis.conf.example").read_text()
    assert_runs_a_job(prefix / "bin/redis-sem", *example.splitlines())


def test_make_install_leaves_no_older_module_for_an_older_config_to_load(tmp_path):
    older = tmp_path / "usr/local/lib/redis/modules" / LIBRARY
    older.parent.mkdir(parents=True)
    older.write_text("an older version")
    line = make("install", f"DESTDIR={tmp_path}").splitlines()[-1]
    assert str(older.readlink()) == shlex.split(line)[1]


def test_make_install_needs_no_cargo_once_all_is_built_as_under_sudo(tmp_path):
    run(
        "make",
        "-C",
        ROOT,
        "install",
        "PROFILE=dev",
        f"DESTDIR={tmp_path}",
        env={"PATH": os.defpath},
    )
    assert VERSION in run(tmp_path / "usr/local/bin/redis-sem", "--version")


def test_the_dockerfiles_steps_give_a_server_that_loads_the_module_once(tmp_path):
    steps = (ROOT / "Dockerfile").read_text()
    [build] = re.findall(r"^RUN make (.*)", steps, flags=re.M)
    make(*build.replace("/stage", str(tmp_path)).split())
    # The entry point of the Redis 8 image loads whatever is there.
    assert not (tmp_path / "usr/local/lib/redis/modules").exists()
    [command] = re.findall(r"^CMD (.*)", steps, flags=re.M)
    config = " ".join(["", *json.loads(command)]).replace(" --", "\n")
    assert_runs_a_job(tmp_path / "usr/local/bin/redis-sem", *staged(tmp_path, config))


def assert_works_as_the_manuals_app_user(*program):
    """The program is given a URL, and prints a fencing token."""
    with testbed.server(*USERS) as server:
        assert int(run(*program, server.url.replace("//", "//app:change-me@"))) > 0
        admin = server.url.replace("//", "//admin:change-me@")
        denials = run(testbed.cli_path(), "-u", admin, "--json", "ACL", "LOG")
        assert json.loads(denials) == []


def test_the_wheel_runs_a_job_in_an_empty_environment():
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    python = Path("venv/bin/python").absolute()
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", package("*.whl"))
    Path("job.py").write_text("""
import sys
from redis_semaphore_native import Semaphore, SemaphoreConfig

config = SemaphoreConfig("job", limit=1, namespace="sem:app")
with Semaphore(sys.argv[1], config) as semaphore:
    assert semaphore.refresh() and semaphore.status().used_slots == 1
    assert not Semaphore(sys.argv[1], config).acquire(blocking=False)
    print(semaphore.fencing_token)
""")
    assert_works_as_the_manuals_app_user(python, "-I", "job.py")


def test_the_npm_package_runs_a_job_in_an_empty_project():
    Path("package.json").write_text('{"type": "module"}')
    run("npm", "install", "--offline", "--no-audit", "--no-fund", *DIST.glob("*.tgz"))
    Path("job.js").write_text("""
import assert from "node:assert";
import { Client } from "redis-semaphore-native";

const jobs = new Client(process.argv[2]).semaphore("{sem:app}:jobs", { limit: 2 });
await jobs.hold({ permits: 2 }, async (lease) => {
  assert.equal(await jobs.tryAcquire({ timeout: 100 }), null);
  await lease.resize(1);
  assert.equal((await jobs.details()).leases[0].permits, 1);
  console.log(`${lease.token}`);
});
""")
    assert_works_as_the_manuals_app_user("node", "job.js")
