"""Run the commands of `docs/performance.md`, and put the tables that they print into that page.

Each `sh` block there has one command, and is followed by as many tables as that prints. A run takes
about half an hour, and needs the machine to itself.
"""

import argparse
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/performance.md"
_BLOCK = re.compile(r"^(```sh\npython (benchmarks/.*)\n```\n)((?:\n(?:\|.*\n)+)*)", re.M)
_TABLE = re.compile(r"^(?:\|.*\n)+", re.M)


def refreshed(page: str, run: Callable[[str], str], only: str = "") -> str:
    """Return the page with new tables for each command that matches a pattern."""

    def replace(block: re.Match[str]) -> str:
        if not re.search(only, block[2]):
            return block[0]
        return block[1] + "".join(f"\n{x}" for x in _TABLE.findall(run(block[2])))

    return _BLOCK.sub(replace, page)


def output_of(command: str, treebank: Path) -> str:
    arguments = [str(treebank.resolve()) if x == "trees" else x for x in shlex.split(command)]
    print(f"python {command}", flush=True)
    run = partial(subprocess.run, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    print(output := run([sys.executable, *arguments]).stdout, flush=True)
    return output


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("treebank", type=Path, help="the folder with train.txt and dev.txt")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the commands to run")
    options = parser.parse_args(argv)
    run = partial(output_of, treebank=options.treebank)
    PAGE.write_text(refreshed(PAGE.read_text("utf-8"), run, options.only), "utf-8")


if __name__ == "__main__":
    main()
