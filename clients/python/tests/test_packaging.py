"""The package as a user installs it, into a clean environment."""

import shutil
import subprocess
import sys
import venv

import pytest
from support import PROJECT

CHECK = """
import importlib.resources, sys, redis, redis_semaphore_native as package
assert package.__file__.startswith(sys.prefix)
assert importlib.resources.files(package).joinpath("py.typed").is_file()
with package.Mutex(redis.Redis.from_url(sys.argv[1]), sys.argv[2]) as mutex:
    print(mutex.status().used_slots)
try:
    package.PrometheusMetrics()
except ImportError as error:
    print(error)
"""


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def built_wheel(folder):
    # `build` makes the wheel from the source archive, which checks that too.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, PROJECT, cwd=folder)
    [wheel] = folder.glob("redis_semaphore_native-*-py3-none-any.whl")
    return wheel


def git_url(folder):
    # A repository of the files as they are now, so that uncommitted work is tested too.
    repository = folder / "repository"
    shutil.copytree(PROJECT, repository / "clients/python", ignore=shutil.ignore_patterns(".*"))
    settings = ("-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        run("git", *settings, *command, cwd=repository)
    return f"git+{repository.as_uri()}#subdirectory=clients/python"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_install_works_without_the_optional_dependency(source, tmp_path, server, name):
    venv.create(tmp_path / "venv", with_pip=True)
    python = tmp_path / "venv/bin/python"
    run(python, "-m", "pip", "install", "-q", source(tmp_path), cwd=tmp_path)
    used, advice = run(python, "-I", "-c", CHECK, server.url, name, cwd=tmp_path).splitlines()
    assert used == "1"
    assert "pip install prometheus-client" in advice
