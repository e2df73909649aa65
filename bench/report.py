"""Turns figures into Markdown, for the terminal and for docs/performance.md."""

import json
import platform
import subprocess
from importlib.metadata import version
from pathlib import Path

import cpuinfo  # type: ignore[import-untyped]
import psutil
import testbed
from tabulate import tabulate

from . import wire
from .figures import FEW, MANY, NPM, PY, Figure, Goal, Section

PAGE = testbed.ROOT / "docs/performance.md"
BEGIN = "<!-- make bench writes from here -->"
END = "<!-- make bench writes up to here -->"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"


def tables(figures: list[Figure]) -> str:
    """A table per section, then one of the goals that compare the module with a peer."""
    sections = {
        section.value: [_row(figure) for figure in figures if figure.section is section]
        for section in Section
    }
    sections["Against the peers"] = [
        _comparison(figure, goal) for figure in figures for goal in figure.goals if _has_peer(goal)
    ]
    return "\n\n".join(
        f"### {heading}\n\n{tabulate(rows, 'keys', 'github', disable_numparse=True)}"
        for heading, rows in sections.items()
        if rows
    )


def setting(rounds: int) -> str:
    """The hardware, how busy it is, and the versions."""
    with testbed.server() as server, wire.client(server) as client:
        info = client.info("server") | client.info("memory")
    product = "Valkey" if "valkey_version" in info else "Redis"
    rows = {
        "Processor": f"{cpuinfo.get_cpu_info().get('brand_raw')}, {psutil.cpu_count()} cores",
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "System": f"{platform.system()} {platform.machine()}",
        "Load average at the start": f"{psutil.getloadavg()[0]:.1f}",
        "Server": f"{product} {info[f'{product.lower()}_version']}, {info['mem_allocator']}",
        "PyPI peer": f"py-redis-semaphore {version('py-redis-semaphore')}, "
        f"redis-py {version('redis')}, Python {platform.python_version()}",
        "npm peer": f"redis-semaphore {_npm_version('redis-semaphore')}, "
        f"ioredis {_npm_version('ioredis')}, Node.js {_version_of('node')}",
        "Instruction counts": _version_of("valgrind"),
        "Command": f"`make bench ROUNDS={rounds}`",
    }
    return "### Hardware and versions\n\n" + tabulate(rows.items(), ["Part", "Used"], "github")


def write_page(markdown: str) -> None:
    before, rest = PAGE.read_text().split(BEGIN)
    _, after = rest.split(END)
    PAGE.write_text(f"{before}{BEGIN}\n\n{markdown}\n\n{END}{after}")


def _row(figure: Figure) -> dict[str, str]:
    row = {"Figure": figure.title}
    for subject, samples in figure.samples.items():
        low, high = number(min(samples)), number(max(samples))
        row[subject] = number(figure.median(subject)) + (
            f" ({low} to {high})" if low != high else ""
        )
    if figure.section is Section.SCALE:
        row[f"{MANY} ÷ {FEW}"] = number(figure.median(MANY) / figure.median(FEW))
    if goals := [goal for goal in figure.goals if not _has_peer(goal)]:
        row["Goal"] = _verdict(figure, goals)
    return row


def _has_peer(goal: Goal) -> bool:
    return not {PY, NPM}.isdisjoint([goal.subject, goal.over])


def _verdict(figure: Figure, goals: list[Goal]) -> str:
    """The goals are one bound, for one subject or several."""
    [bound] = {f"{goal.kind} {goal.comparison} {number(goal.bound)}" for goal in goals}
    return f"{bound}: {'met' if all(map(figure.meets, goals)) else '**missed**'}"


def _comparison(figure: Figure, goal: Goal) -> dict[str, str]:
    return {
        "Figure": figure.title,
        "Ratio": f"{goal.subject} ÷ {goal.over}",
        "Measured": number(figure.reached(goal)),
        "Goal": _verdict(figure, [goal]),
    }


def _npm_version(package: str) -> str:
    manifest = Path(__file__).parent / "drivers/node_modules" / package / "package.json"
    return str(json.loads(manifest.read_text())["version"])


def _version_of(program: str) -> str:
    return subprocess.check_output([program, "--version"], text=True).strip()
