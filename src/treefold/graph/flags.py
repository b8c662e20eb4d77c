"""Abseil's command-line flags, parsed when one is first read. They need the extra `scripts`.

`DEFINE_string`, `DEFINE_integer` and the other names of `absl.flags` are here. `FLAGS` holds the
values. It ignores unknown flags when it parses `sys.argv`, and can be called with another list.

Examples:
    >>> _ = tf.flags.DEFINE_integer("passes", 1, "How often to read the data.")
    >>> tf.flags.FLAGS(["train.py", "--passes=3"]), tf.flags.FLAGS.passes
    (['train.py'], 3)
    >>> del tf.flags.FLAGS.passes
    >>> tf.flags.FLAGS.unparse_flags()
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from treefold.graph._left_out import from_extra

from_extra("absl.app")  # now, so that its own flags are there to be replaced
_flags = from_extra("absl.flags")
_values = _flags.FLAGS
_OLD_NAMES = {"flag_name": "name", "default_value": "default", "docstring": "help"}

__all__ = ["FLAGS"]


class _Flags:
    def _parse_flags(self, args: list[str] | None = None) -> list[str]:
        """Returns the arguments that are no flags."""
        return list(_values(sys.argv if args is None else ["", *args], known_only=True)[1:])

    def _parsed(self) -> Any:
        if not _values.is_parsed():
            self._parse_flags()
        return _values

    def __getattr__(self, name: str) -> Any:
        if name == "__flags":  # which scripts list, from the days when it held values
            found = self._parsed().flags_by_module_dict().items()
            return {x.name: x.value for module, own in found if "absl" not in module for x in own}
        return getattr(
            self._parsed() if name in _values or name.startswith("flag") else _values, name
        )

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._parsed(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_values, name)

    def __getitem__(self, name: str) -> Any:
        return self._parsed()[name]

    def __iter__(self) -> Iterator[str]:
        yield from _values

    def __call__(self, argv: list[str], known_only: bool = False) -> Any:
        return _values(argv, known_only)


FLAGS = _Flags()


def _defining(define: Callable[..., Any]) -> Callable[..., Any]:
    def for_script(*args: Any, **kwargs: Any) -> Any:
        kwargs = {_OLD_NAMES.get(key, key): x for key, x in kwargs.items()}
        name, caller = args[0] if args else kwargs["name"], sys._getframe(1).f_globals["__name__"]
        if _values.find_module_defining_flag(name, "").startswith("absl"):  # such as log_dir
            kwargs["allow_override"] = True
        return define(*args, **kwargs, module_name=sys.argv[0] if caller == "__main__" else caller)

    return for_script


def __getattr__(name: str) -> Any:
    found = getattr(_flags, name)
    return _defining(found) if name.startswith("DEFINE_") else found
