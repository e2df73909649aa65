"""The compose files and the manifests: validated, and run with a process for each container."""

import json
import os
import re
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
import testbed
import yaml

DEPLOY = testbed.ROOT / "deploy"
CLI = testbed.ROOT / "target/debug/redis-sem"
PASSWORD = "change-me"


@dataclass
class Container:
    command: list
    variables: dict
    probe: list | None
    has_volume: bool


def from_compose(file):
    compose = [testbed.ROOT / ".tools/compose/bin/docker-compose", "-f", file]
    # It checks the file against its schema first.
    resolved = subprocess.check_output(
        [*compose, "config", "--format", "json"], env={"PASSWORD": PASSWORD}
    )
    for service in json.loads(resolved)["services"].values():
        check = service.get("healthcheck")
        probe = check and ["sh", "-c", check["test"][1].replace("$$", "$")]
        has_volume = any(each["target"] == "/data" for each in service.get("volumes", []))
        yield Container(service["command"], service["environment"], probe, has_volume)


def from_manifests(file):
    subprocess.run(
        [Path(sys.executable).with_name("kubernetes-validate"), "--strict", file], check=True
    )
    for manifest in yaml.safe_load_all(file.read_text()):
        spec = manifest["spec"]
        for number in range(spec.get("replicas", 1) if "template" in spec else 0):
            [container], variables = spec["template"]["spec"]["containers"], {}
            for entry in container["env"]:
                is_secret = "secretKeyRef" in entry.get("valueFrom", {})
                value = entry.get(
                    "value", PASSWORD if is_secret else f"{manifest['metadata']['name']}-{number}"
                )
                for name, known in variables.items():
                    value = value.replace(f"$({name})", known)
                variables[entry["name"]] = value
            probe = container.get("readinessProbe", {}).get("exec", {}).get("command")
            yield Container(container["command"], variables, probe, "volumeClaimTemplates" in spec)


class Machine:
    """Each container's address becomes a port of localhost, and its volume a folder."""

    def __init__(self, containers, folder, stack):
        self.containers, self.folder, self.stack, self.processes = containers, folder, stack, {}
        addresses = [each.variables.get("ADDRESS", "0.0.0.0:9736") for each in containers]
        self.ports = {
            address: stack.enter_context(testbed.reserved_port()) for address in addresses
        }
        script = (DEPLOY / "start-node").read_text()
        module = str(testbed.module_path())
        (folder / "start-node").write_text(re.sub(r"/usr/lib/\S+\.so", module, script))
        (folder / "start-node").chmod(0o755)
        folders = [folder, CLI.parent, testbed.cli_path().parent, os.environ["PATH"]]
        self.path = os.pathsep.join(map(str, folders))

    def here(self, text):
        for address, port in self.ports.items():
            host = testbed.HOST if address.startswith("0.") else "localhost"
            text = text.replace(address, f"{host}:{port}")
        return text

    def inside(self, container):
        home = self.folder / str(self.containers.index(container))
        home.mkdir(exist_ok=True)
        variables = {name: self.here(value) for name, value in container.variables.items()}
        return {"cwd": home, "env": {"PATH": self.path, **variables}}

    def start(self, container):
        command = [self.here(word) for word in container.command]
        on_loopback = ["--bind", testbed.HOST] if container.has_volume else []
        process = subprocess.Popen(command + on_loopback, **self.inside(container))
        self.stack.callback(lambda: (process.kill(), process.wait()))
        self.processes[id(container)] = process

    def stop(self, container):
        self.processes[id(container)].terminate()
        assert self.processes[id(container)].wait(testbed.TIMEOUT_S) == 0

    def run(self, container, *command):
        return subprocess.run(command, timeout=120, **self.inside(container)).returncode


@pytest.mark.parametrize("set_up", ["lone", "sentinel"])
def test_compose_and_kubernetes_run_a_job_through_a_restart(set_up, tmp_path):
    both = [
        from_compose(DEPLOY / f"compose.{set_up}.yaml"),
        from_manifests(DEPLOY / f"kubernetes.{set_up}.yaml"),
    ]
    with ExitStack() as stack:
        machines = []
        for name, containers in zip(("compose", "kubernetes"), both, strict=True):
            (tmp_path / name).mkdir()
            machines.append(Machine(list(containers), tmp_path / name, stack))
        # They take their steps side by side, since most of the time is spent waiting.
        for _ in zip(*(try_out(machine, set_up) for machine in machines), strict=True):
            pass


def try_out(machine, set_up):
    [exporter] = [each for each in machine.containers if "exporter" in each.command]
    nodes = [each for each in machine.containers if each is not exporter]
    [primary] = [
        each
        for each in nodes
        if re.match(r"(server|semaphores)(-0\b|:)", each.variables["ADDRESS"])
    ]
    assert len(nodes) == (1 if set_up == "lone" else 6)

    def sem(line):
        assert machine.run(exporter, "redis-sem", *line.split()) == 0, line

    for container in machine.containers:
        machine.start(container)
    yield
    for node in nodes:
        assert node.has_volume
        testbed.wait_until("its probe", lambda node=node: machine.run(node, *node.probe) == 0)
    sem("ready")
    sem("acquire job --owner long --ttl 1h")

    # A Sentinel asks the primary for its replicas every 10 s.
    def count(node):
        words = ["-p", machine.here(node.variables["ADDRESS"]).split(":")[1], "info", "sentinel"]
        return subprocess.check_output(["redis-cli", *words], text=True, **machine.inside(node))

    for sentinel in (each for each in nodes if "sentinel" in each.command):
        testbed.wait_until(
            "it knows all", lambda each=sentinel: "slaves=2,sentinels=3" in count(each)
        )
    machine.stop(primary)
    assert machine.run(primary, *primary.probe) != 0
    yield
    if set_up == "sentinel":
        sem("ready --degraded")
    machine.start(primary)
    yield
    sem("ready")
    sem("refresh job long")
    # The Sentinels have rewritten its config by now.
    machine.stop(primary)
    machine.start(primary)
    for line in ("ready", "run other -- true", "doctor"):
        sem(line)
    metrics = urllib.request.urlopen(machine.here("http://0.0.0.0:9736/metrics")).read().decode()
    assert 'redis_semaphore_findings{severity="broken"} 0' in metrics
