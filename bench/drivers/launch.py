"""Starts a driver in a process of its own, and talks to it."""

import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import testbed

from ..figures import FLOOR_PYTHON, MODULE_NODE, MODULE_PYTHON, NPM, OURS_NODE, OURS_PYTHON, PY

NAME = "contested"
_PYTHON = (sys.executable, ".py")
_NODE = ("node", ".js")
_DRIVERS = {
    MODULE_PYTHON: (_PYTHON, "module"),
    PY: (_PYTHON, "peer"),
    MODULE_NODE: (_NODE, "module"),
    NPM: (_NODE, "peer"),
    FLOOR_PYTHON: (_PYTHON, "floor"),
}
_APPLICATIONS = {
    OURS_PYTHON: (_PYTHON, "ours"),
    PY: (_PYTHON, "peer"),
    OURS_NODE: (_NODE, "ours"),
    NPM: (_NODE, "peer"),
}
APPLICATIONS = list(_APPLICATIONS)
SEMAPHORES = [MODULE_PYTHON, PY, MODULE_NODE, NPM]


@dataclass(frozen=True)
class Driver:
    _input: IO[str]
    _output: IO[str]

    def start(self) -> None:
        print(file=self._input, flush=True)

    def line(self) -> str:
        if line := self._output.readline():
            return line
        raise RuntimeError("the driver failed, or took too long")

    def results(self) -> list[Any]:
        return list(json.loads(self.line()))


def connected(
    subject: str, server: testbed.Server, **scenario: object
) -> AbstractContextManager[Driver]:
    """A driver whose workers have connected. `driver.Scenario` has the other fields."""
    return _launch("driver", *_DRIVERS[subject], server, scenario)


def application(
    subject: str, server: testbed.Server, **scenario: object
) -> AbstractContextManager[Driver]:
    """The same for a whole client. `application.Scenario` has the other fields."""
    return _launch("application", *_APPLICATIONS[subject], server, scenario)


@contextmanager
def _launch(
    stem: str,
    language: tuple[str, str],
    lease: str,
    server: testbed.Server,
    scenario: dict[str, object],
) -> Iterator[Driver]:
    interpreter, suffix = language
    scenario |= {"lease": lease, "port": server.port, "name": NAME}
    program = [interpreter, str(Path(__file__).with_name(stem + suffix)), json.dumps(scenario)]
    with subprocess.Popen(
        program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        assert child.stdin and child.stdout
        deadline = threading.Timer(testbed.TIMEOUT_S, child.kill)
        deadline.start()
        try:
            driver = Driver(child.stdin, child.stdout)
            driver.line()
            yield driver
        finally:
            deadline.cancel()
            child.kill()
