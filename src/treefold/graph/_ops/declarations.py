"""Name and document the operations that are declared, many of a kind, and not written out."""

from collections.abc import Callable, Sequence

from treefold.graph._core.build import Arguments, Result, builds
from treefold.graph._core.dtypes import DType, boolean, int32
from treefold.graph._core.tensor import OPERATORS

# For a docstring: the first sentence, the arguments of an example, and what that gives.
About = tuple[str, str, str]

_DOCSTRING = """{summary}

Args:
{args}

Returns:
    {returns}

Examples:
    >>> tf.{kind}({given}).eval().tolist()
    {result}
"""


def docstring(kind: str, about: About, returns: str, **args: str) -> str:
    """The docstring of a function that a declaration makes."""
    summary, given, result = about
    lines = "\n".join(f"    {name}: {text}" for name, text in args.items())
    return _DOCSTRING.format(
        kind=kind, summary=summary, args=lines, returns=returns, given=given, result=result
    )


def tensor_of(allowed: Sequence[DType]) -> str:
    """How a docstring describes an argument that has one of these dtypes."""
    if boolean in allowed:
        return "A tensor." if len(allowed) > 1 else "A `bool` tensor."
    return "A tensor of numbers." if int32 in allowed else "A tensor of floats."


def named(
    kind: str, function: Callable[Arguments, Result], doc: str | None
) -> Callable[Arguments, Result]:
    """Finish a function that a declaration made."""
    function.__doc__ = doc
    function.__name__ = function.__qualname__ = kind
    OPERATORS[kind] = built = builds(function)
    return built
