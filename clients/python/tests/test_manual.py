"""The programs in the manual work as they are printed."""

import re

from support import program
from testbed import HOST, ROOT, TIMEOUT_S


def test_the_manuals_programs_run(own_server):
    pages = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    sources = re.findall(r"```python\n(.*?)```", pages, re.DOTALL)
    assert sources
    for source in sources:
        here = source.replace("Redis()", f"Redis(host={HOST!r}, port={own_server.port})")
        here = here.replace("redis://127.0.0.1:6379", own_server.url)
        assert here != source
        with program(here) as process:
            assert process.communicate(timeout=TIMEOUT_S)[0]
            assert process.returncode == 0
