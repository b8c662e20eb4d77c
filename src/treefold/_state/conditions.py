"""Compile many small conditions into one function. A loop over them would take twice as long.

>>> items = []
>>> test = all_hold([("len({0}) == {1}", items, 0)])
>>> test(), items.append(1), test()
(True, None, False)
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import count, islice
from operator import call, is_
from types import CodeType, FunctionType

from treefold._state.places import UNASSIGNED, Condition

Test = Callable[[], bool]

_PER_FUNCTION = 32  # so that the like layers of a large model share their code
_GLOBALS = {"__name__": __name__, "is_": is_, "UNASSIGNED": UNASSIGNED}


def all_hold(conditions: Iterable[Condition]) -> Test:
    """Return a function that tells whether all the conditions hold when it is called."""
    rest, tests = iter(conditions), list[Test]()
    while (part := list(islice(rest, _PER_FUNCTION))) or not tests:
        code = _compiled(tuple([(x[0], len(x) - 1) for x in part]))
        tests.append(FunctionType(code, _GLOBALS, None, tuple([y for x in part for y in x[1:]])))
    return tests[0] if len(tests) == 1 else lambda: all(map(call, tests))


@lru_cache(maxsize=1024)
def _compiled(templates: tuple[tuple[str, int], ...]) -> CodeType:
    """Compile the conjunction of templates, each of which comes with its operand count."""
    names = (f"x{i}" for i in count())
    operands = [list(islice(names, size)) for _, size in templates]
    terms = [text.format(*own) for (text, _), own in zip(templates, operands, strict=True)]
    made: dict[str, FunctionType] = {}
    exec(
        f"def test({', '.join(name for own in operands for name in own)}):\n"
        f" try: return {' and '.join(terms) or True}\n"
        " except UNASSIGNED: return False",
        made,
    )
    return made["test"].__code__
