"""Measures the module beside the Lua semaphores. A run of all rows rewrites the docs."""

import argparse
import inspect
import resource
import sys
import time
from collections.abc import Callable

from . import charts, report
from .figures import Figure
from .rows import (
    background,
    clients,
    confirmed,
    contention,
    failover,
    idle,
    lapse,
    long,
    memory,
    newest,
    pairs,
    rates,
    real,
    scale,
    stalls,
    waiting,
)

WORKLOADS: list[Callable[[int], list[Figure]]] = [
    clients.block,
    clients.crowd,
    clients.heartbeats,
    real.calls,
    real.trips,
    real.among,
    # Before the rows that it repeats, so that theirs are the profiles that stay.
    newest.redis8,
    pairs.pair,
    pairs.instructions,
    background.watching,
    pairs.replica,
    pairs.cluster,
    scale.syscalls,
    long.long,
    confirmed.keeping,
    confirmed.confirmation,
    failover.outage,
    failover.safely,
    rates.window,
    rates.increx,
    rates.quota,
    rates.throttled,
    contention.contention,
    contention.order,
    waiting.death,
    waiting.waiters,
    scale.handoff,
    scale.inboxes,
    scale.groups,
    scale.names,
    scale.holders,
    lapse.lapse,
    stalls.stalls,
    stalls.flood,
    background.listings,
    idle.quiet,
    background.queues,
    background.wakeups,
    memory.memory,
    scale.million,
]
ROWS = {workload.__name__: workload for workload in WORKLOADS}
# The most waiters that a row connects, and some to spare.
OPEN_FILES = 16_000


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:14}{inspect.getdoc(row)}" for name, row in ROWS.items())
    parser = argparse.ArgumentParser(
        "bench",
        description=__doc__,
        epilog=f"rows:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", help="run only these, and only print their figures")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}. The rows are:\n{listing}")
    if arguments.rounds < 1:
        parser.error("--rounds takes 1 or more")
    return arguments


def allow_open_files() -> None:
    """The servers inherit the limit, so this comes before the first of them."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, OPEN_FILES), hard))
    except ValueError:
        sys.exit(f"bench: needs {OPEN_FILES} open files, but `ulimit -Hn` is {hard}")


def main() -> None:
    arguments = parse_arguments()
    allow_open_files()
    setting = report.setting(arguments.rounds)
    chosen, figures, started = arguments.rows or list(ROWS), [], time.monotonic()
    for place, name in enumerate(chosen, start=1):
        progress = f"[{place}/{len(chosen)}, {time.monotonic() - started:3.0f} s]"
        print(progress, f"{name}: {inspect.getdoc(ROWS[name])}", file=sys.stderr)
        figures += ROWS[name](arguments.rounds)

    tables = report.tables(figures) | {"machine": setting}
    for name, table in (tables | {"goals": report.verdicts(figures)}).items():
        print(f"\n### {name}\n\n{table}")
    if not arguments.rows:
        report.write_page(tables)
        charts.draw(figures, report.PAGE.parent / "charts")
        print(f"\nWrote {report.PAGE} and its charts.")


if __name__ == "__main__":
    main()
