"""A script's entry point. It needs the extra `scripts`."""

import sys
from collections.abc import Callable
from typing import Any

from treefold.graph import flags
from treefold.graph._left_out import from_extra

__all__ = ["flags", "run"]


def run(main: Callable[[list[str]], Any] | None = None, argv: list[str] | None = None) -> None:
    """Parse the flags, call `main` with the other arguments, and exit with its result.

    It needs the extra `scripts`.

    Args:
        main: Takes a list of the program's name and those. By default the script's `main`.
        argv: The command line. By default `sys.argv`.

    Raises:
        SystemExit: When `main` returns, or if a flag's value is wrong.

    Examples:
        >>> import subprocess, sys
        >>> script = "import treefold.graph as tf; tf.app.run(lambda argv: print(argv[1:]))"
        >>> subprocess.check_output([sys.executable, "-c", script, "data.txt"], text=True).strip()
        "['data.txt']"
    """

    def parse(arguments: list[str]) -> Any:
        try:
            return flags.FLAGS(arguments, known_only=True)
        except flags.Error as error:
            sys.exit(f"{error}\nGive --help for the flags.")

    from_extra("absl.app").run(main or sys.modules["__main__"].main, argv, parse)
