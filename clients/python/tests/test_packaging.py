"""The package as a user installs it, into a clean environment. The builds are debug ones."""

import os
import shutil
import subprocess
import sys
import venv

from support import PROJECT
from testbed import ROOT

CHECK = """
import importlib.resources, importlib.util, sys, redis_semaphore_native as package
assert package.__file__.startswith(sys.prefix)
assert importlib.resources.files(package).joinpath("py.typed").is_file()
assert not importlib.util.find_spec("redis")
with package.Mutex(sys.argv[1], sys.argv[2]) as mutex:
    print(mutex.status().used_slots)
try:
    package.PrometheusMetrics()
except ImportError as error:
    print(error)
"""


def run(*command, cwd, **environment):
    options = {"cwd": cwd, "env": os.environ | environment, "stdout": subprocess.PIPE}
    return subprocess.run(command, check=True, text=True, **options).stdout


def install_and_check(source, folder, server, name, **environment):
    venv.create(folder / "venv")
    python = folder / "venv/bin/python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "-q", source, cwd=folder, **environment)
    used, advice = run(python, "-I", "-c", CHECK, server.url, name, cwd=folder).splitlines()
    assert used == "1"
    assert "pip install prometheus-client" in advice


def test_a_wheel_needs_neither_rust_nor_redis_py(tmp_path, server, name):
    run(
        sys.executable,
        "-m",
        "maturin",
        "build",
        "-q",
        "-i",
        sys.executable,
        "-o",
        tmp_path,
        cwd=PROJECT,
    )
    [wheel] = tmp_path.glob("redis_semaphore_native-*-cp310-abi3-*.whl")
    install_and_check(wheel, tmp_path, server, name, PATH="", PIP_NO_INDEX="1")


def test_an_install_from_a_git_url_works(tmp_path, server, name):
    # A repository of the files as they are now, so that uncommitted work is tested too.
    repository = tmp_path / "repository"
    for file in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / file).is_file():
            (repository / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / file, repository / file)
    settings = ("-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        run("git", *settings, *command, cwd=repository)
    url = f"git+{repository.as_uri()}#subdirectory=clients/python"
    # This spares it the dependencies' builds.
    target = str(ROOT / "target")
    build = {"CARGO_TARGET_DIR": target, "MATURIN_PEP517_ARGS": "--profile dev"}
    install_and_check(url, tmp_path, server, name, **build)
