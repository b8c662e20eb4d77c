"""Tell whether code may act on the world outside Python, where nothing can be undone.

The answer errs on the safe side: all that the code can reach must be known to be harmless.
"""

from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType

from treefold._state.code import PURE, is_framework, is_installed, package_of, words
from treefold._state.effects import IMPURE, home_in_c
from treefold._state.reach import Reach

_HARMLESS = PURE - {"sys", "warnings"} | words("random copy dataclasses enum numbers fractions")
# The built-ins and the parts of torch and NumPy that write, or that run other code.
_ACTING = IMPURE | words("exec __import__ save savez savez_compressed savetxt tofile dump memmap")
_ACTING_PARTS = words("utils distributed hub multiprocessing")


def may_act_outside(reach: Reach, arguments: Iterable[object]) -> bool:
    """Tell whether the code of a search may print or write a file, say, given these objects."""
    is_unseen = reach.opaque or reach.unwatched or reach.foreign
    if is_unseen or reach.usage.mentions(_ACTING | _ACTING_PARTS):
        return True
    found = (x for x, _, _ in reach.found.values())
    return not all(map(_is_harmless, {*map(_home, found), *map(_home, arguments)}))


def _home(x: object) -> str:
    """Return the name of the module that implements an object."""
    if type(x) is BuiltinFunctionType:
        return "io" if x.__name__ in _ACTING else str(home_in_c(x))
    if type(x) is ModuleType:
        return x.__name__
    return str((x if issubclass(type(x), FunctionType | type) else type(x)).__module__)


def _is_harmless(module: str) -> bool:
    if is_framework(module):
        return _ACTING_PARTS.isdisjoint(module.split("."))
    return not is_installed(module) or package_of(module).lstrip("_") in _HARMLESS
