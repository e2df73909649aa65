"""Checks that imports run one way in each crate whose source folder is an argument.

Among the files and folders of one folder there is no cycle, and `server` names nothing outside
itself. A file may use what its parent defines; a re-export counts as the file that it comes from.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

Name = tuple[str, ...]
RELATIVE = ("crate", "super", "self")


def paths_in(file: Path) -> Iterator[tuple[str, str]]:
    """Each path outside the comments and the unit tests, with the name that `use` gives it."""
    code = re.sub(r"//.*|(?s:#\[cfg\(test\)\]\s*mod \w+ \{.*?\n\})", "", file.read_text())
    # Turns a::{b, c::{d, e}} into a::b, a::c::d, a::c::e, from the inside out.
    while group := re.search(r"((?:\w+::)+)\{([^{}]*)\}", code):
        paths = ",".join(group[1] + part.strip() for part in group[2].split(",") if part.strip())
        code = code.replace(group[0], paths, 1)
    for statement in code.split(";"):
        is_use = re.search(r"\buse\s", statement)
        for path, last, alias in re.findall(r"((?:\w+::)+([\w*]+))(?: as (\w+))?", statement):
            yield path, (alias or last) if is_use else ""


def faults(source: Path) -> Iterator[str]:
    files: dict[Name, Path] = {}
    for file in sorted(source.rglob("*.rs")):
        parts = file.relative_to(source).with_suffix("").parts
        if "tests" not in parts:
            files[parts[:-1] if parts[-1] in ("lib", "main", "mod") else parts] = file
    if () not in files:
        yield f"{source} is not the source folder of a crate"

    uses: list[tuple[Name, Name]] = []
    origins: dict[Name, Name] = {}
    for module, file in files.items():
        for path, alias in paths_in(file):
            words = path.split("::")
            if words[0] in RELATIVE or (*module, words[0]) in files:
                base = () if words[0] == "crate" else module[: len(module) - words.count("super")]
                name = (*base, *(word for word in words if word not in RELATIVE))
                uses.append((module, name))
                if name[-1] == "*" and name[:-1] in files:
                    yield f"{file}: {path} hides what it imports"
                elif alias and (*module, alias) not in files:
                    origins[(*module, alias)] = name

    graph: dict[Name, dict[Name, str]] = {}
    for module, name in uses:
        # Goes down to the folder where the two part ways.
        for depth in range(1, len(module) + 1):
            name = origins.get(name[:depth], name)
            here, there = module[:depth], name[:depth]
            if here != there:
                use = f"{files[module]} uses {'::'.join(name)}"
                if here == ("server",):
                    yield f"{use}, which lies above it"
                elif there in files:
                    graph.setdefault(here, {})[there] = use
                break
    yield from cycles(graph)


def cycles(graph: dict[Name, dict[Name, str]]) -> Iterator[str]:
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        steps = [graph[user].pop(used) for user, used in pairwise(reversed(error.args[1]))]
        yield "\n  ".join(["a cycle:", *steps])
        yield from cycles(graph)


if __name__ == "__main__":
    sys.exit("\n".join(fault for source in sys.argv[1:] for fault in faults(Path(source))) or None)
