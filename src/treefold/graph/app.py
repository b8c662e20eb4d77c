"""A script's entry point. It needs the extra `scripts`."""

import sys
from collections.abc import Callable
from typing import Any

from treefold.graph import flags
from treefold.graph._left_out import from_extra

__all__ = ["flags", "run"]


def run(main: Callable[[list[str]], Any] | None = None, argv: list[str] | None = None) -> None:
    """Parse the flags, call `main` with the other arguments, and exit with its result."""

    def parse(arguments: list[str]) -> Any:
        try:
            return flags.FLAGS(arguments, known_only=True)
        except flags.Error as error:
            sys.exit(f"{error}\nGive --help for the flags.")

    from_extra("absl.app").run(main or sys.modules["__main__"].main, argv, parse)
