"""Turns figures into Markdown, for the terminal and for the docs."""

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
from .figures import FEW, MANY, Figure, Goal, Section
from .rows import newest

PAGE = testbed.ROOT / "docs/internals/benchmarks.md"
PAGES = [testbed.ROOT / "docs/operating/performance.md", PAGE]
END = "<!-- end -->"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"


def tables(figures: list[Figure]) -> dict[str, str]:
    """A table for each section that has figures, by the section's name."""
    sections = {
        section.value: [_row(figure) for figure in figures if figure.section is section]
        for section in Section
    }
    return {name: _table(rows) for name, rows in sections.items() if rows}


def verdicts(figures: list[Figure]) -> str:
    """The goals are for whoever works on the project, so they go to the terminal alone."""
    return _table([_verdict(figure, goal) for figure in figures for goal in figure.goals])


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
        "Redis 8": _version_of(str(newest.SERVER)).split()[2].removeprefix("v="),
        "PyPI peer": f"py-redis-semaphore {version('py-redis-semaphore')}, "
        f"redis-py {version('redis')}, Python {platform.python_version()}",
        "npm peer": f"redis-semaphore {_npm_version('redis-semaphore')}, "
        f"ioredis {_npm_version('ioredis')}, Node.js {_version_of('node')}",
        "Instruction counts": _version_of("valgrind"),
        "Command": f"`make bench ROUNDS={rounds}`",
    }
    return tabulate(rows.items(), ["Part", "Used"], "github")


def write_page(tables: dict[str, str]) -> None:
    """Each table goes to the one page that marks a place for it."""
    for name, table in tables.items():
        begin = f"<!-- make bench: {name} -->"
        [page] = [page for page in PAGES if begin in page.read_text()]
        before, rest = page.read_text().split(begin)
        _, after = rest.split(END, 1)
        page.write_text(f"{before}{begin}\n\n{table}\n\n{END}{after}")


def _table(rows: list[dict[str, str]]) -> str:
    return tabulate(rows, "keys", "github", disable_numparse=True)


def _row(figure: Figure) -> dict[str, str]:
    row = {"Figure": figure.title}
    for subject, samples in figure.samples.items():
        low, high = number(min(samples)), number(max(samples))
        row[subject] = number(figure.median(subject)) + (f" ({low}..{high})" if low != high else "")
    if figure.section is Section.SCALE:
        row[f"{MANY} ÷ {FEW}"] = number(figure.median(MANY) / figure.median(FEW))
    return row


def _verdict(figure: Figure, goal: Goal) -> dict[str, str]:
    outcome = "met" if figure.meets(goal) else "MISSED"
    return {
        "Figure": f"{figure.section.value}: {figure.title}",
        "Of": f"{goal.subject} ÷ {goal.over}" if goal.over else goal.subject,
        "Measured": number(figure.reached(goal)),
        "Goal": f"{goal.comparison} {number(goal.bound)}: {outcome}",
    }


def _npm_version(package: str) -> str:
    manifest = Path(__file__).parent / "drivers/node_modules" / package / "package.json"
    return str(json.loads(manifest.read_text())["version"])


def _version_of(program: str) -> str:
    return subprocess.check_output([program, "--version"], text=True).strip()
