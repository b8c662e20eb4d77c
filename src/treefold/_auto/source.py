"""Compile a function again so that a hook sees whatever it is about to call.

Each call `f(x)` becomes `hook(f)(x)`. The new code keeps the file, the lines and the variables of
the old, so tracebacks and closures are as they were. Code whose source is missing, or is not what
it was compiled from, is left alone.

>>> import textwrap
>>> code = with_hook(textwrap.dedent.__code__, lambda f: f)
>>> with_code(textwrap.dedent, code)("  a")
'a'
"""

import __future__

import ast
import dis
import inspect
import linecache
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from tokenize import TokenError
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from treefold._auto.runs import with_runs_apart

Definition = ast.FunctionDef | ast.Lambda
Hook = Callable[[object], object]
RunHook = Callable[..., object]
"""Takes the `RunCode` of all runs, one's number and its arguments. Gives its results, or None."""

_HOOK = "<treefold's hook>"  # a constant of the new code, until the hook takes its place
_FUTURE = __future__.annotations.compiler_flag
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
# Which of these the compiler picks for a call depends on what the file imports.
_UNSTEADY = ("PUSH_NULL", "EXTENDED_ARG", "NOP", "PRECALL", "KW_NAMES")

_NEVER_TRACED = frozenset(["super", "len", "isinstance", "type", "range", "append", "extend"])


class RunCode(NamedTuple):
    """A `Run`, compiled."""

    code: CodeType
    takes_data: bool


def with_code(function: FunctionType, code: CodeType) -> FunctionType:
    """Return a function like this one, with other code."""
    new = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    new.__kwdefaults__ = function.__kwdefaults__
    return new


@lru_cache(maxsize=4096)
def _with_hook(code: CodeType, file: str, hook: Hook, run_hook: RunHook | None) -> CodeType | None:
    if not (found := definition_of(code)):
        return None
    definition, owner = found
    body = definition.body if isinstance(definition.body, list) else [definition.body]
    calls, runs = [x for part in body for x in _own_nodes(part) if isinstance(x, ast.Call)], []
    if run_hook and isinstance(definition, ast.FunctionDef):
        is_method = code.co_qualname.endswith(f"{owner}.{code.co_name}") and bool(owner)
        runs = with_runs_apart(definition, code, is_method, partial(_from_holder, "run"))
    for call in calls:
        name = getattr(call.func, "id", getattr(call.func, "attr", ""))
        mapped = getattr(call.args[0], "id", "") if name == "map" and call.args else ""
        if _NEVER_TRACED.isdisjoint([name, mapped]):
            call.func = ast.copy_location(
                ast.Call(_from_holder("call"), [call.func], []), call.func
            )
    codes = [
        RunCode(compiled(x, "", code, ()).replace(co_qualname=code.co_qualname), takes_data)
        for x, takes_data in runs
    ]
    holder = _Holder(call=hook, run=run_hook and partial(run_hook, codes))
    return _finished(compiled(definition, owner, code, code.co_freevars), code, holder)


def with_hook(code: CodeType, hook: Hook, run_hook: RunHook | None = None) -> CodeType | None:
    """Return code that calls whatever the hook gives for each callee, or None if it cannot.

    If it calls itself, each of its runs of tensor statements is first offered to `run_hook`.
    """
    return _with_hook(code, code.co_filename, hook, run_hook)  # equal code may be from other files


def _from_holder(name: str) -> ast.expr:
    return ast.Attribute(ast.Constant(_HOOK), name, ast.Load())


class _Holder(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]


def definition_of(code: CodeType) -> tuple[Definition, str] | None:
    """Return a fresh syntax tree of a function's source, and the name of its class."""
    classes = re.findall(r"(\w+)\.(?!<locals>)", code.co_qualname)
    owner = classes[-1] if classes else ""
    with suppress(SyntaxError, ValueError, TokenError):
        for node in _definitions(code):
            with suppress(SyntaxError):
                if _steps(compiled(node, owner, code, code.co_freevars)) == _steps(code):
                    return node, owner
    return None


def _definitions(code: CodeType) -> Sequence[Definition]:
    """Parse the functions that start on the first line of some code.

    A library's file has a syntax tree of many megabytes, so a `def` is parsed by itself.
    """
    lines, first = linecache.getlines(code.co_filename), code.co_firstlineno
    if code.co_name != "<lambda>":
        block = inspect.getblock(lines[first - 1 :])
        before = ["\n" * (first - 2), "if 1:\n"] if block and block[0][0].isspace() else []
        lines = [*(before or ["\n" * (first - 1)]), *block]
    nodes = ast.walk(_quietly("".join(lines), "", ast.PyCF_ONLY_AST))
    if code.co_name == "<lambda>":
        return [x for x in nodes if type(x) is ast.Lambda and x.lineno == first]
    return [x for x in nodes if type(x) is ast.FunctionDef and x.name == code.co_name][:1]


def compiled(
    definition: Definition, owner: str, like: CodeType, outer_names: Sequence[str]
) -> CodeType:
    """Compile a function in the class `owner` and the file of other code, with free variables."""
    free = ", ".join(x for x in outer_names if x != "__class__" or not owner)
    # The class gives private names their prefix. Its own name must not become a free variable.
    source = f"class {owner or 'outer'}:\n def outer({free}): pass"
    tree: ast.Module = ast.parse(source if owner else f"def outer({free}): pass")
    outer: Any = tree.body[0].body[0] if owner else tree.body[0]  # type: ignore[attr-defined]
    outer.body = [ast.Expr(definition) if isinstance(definition, ast.Lambda) else definition]
    if isinstance(definition, ast.FunctionDef) and definition.name not in outer_names:
        outer.body.insert(0, ast.Global([definition.name]))
    code = _quietly(ast.fix_missing_locations(tree), like.co_filename, like.co_flags & _FUTURE)
    for _ in range(2 + bool(owner)):
        code = _inner(code)[-1]
    return code  # type: ignore[no-any-return]


def _quietly(source: str | ast.Module, file: str, flags: int) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Python has warned when it first compiled it
        return compile(source, file, "exec", flags, dont_inherit=True)


def _inner(code: CodeType) -> list[CodeType]:
    return [x for x in code.co_consts if type(x) is CodeType]


def _steps(code: CodeType) -> list[object]:
    """List all about code that an edit of its source would change."""
    steps: list[object] = [code.co_freevars, code.co_varnames, code.co_argcount]
    for step in dis.get_instructions(code):
        if type(step.argval) is CodeType:
            steps.append(_steps(step.argval))
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "CALL"):
            steps.append(step.argval)
        elif step.opname not in _UNSTEADY:
            is_jump = step.opcode in dis.hasjrel
            steps.append((step.opname, is_jump or (type(step.argval), step.argval), step.positions))
    return [*steps, [x for x in code.co_consts if type(x) is tuple]]


def _own_nodes(root: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes under a root, except in inner functions, which may outlive the call."""
    stack = [root]
    for node in stack:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
            yield node
            stack += ast.iter_child_nodes(node)


def _finished(new: CodeType, old: CodeType, holder: object) -> CodeType:
    """Put the hook into new code, and give it back the names and inner functions of the old."""
    originals = {(x.co_name, *x.co_positions()): x for x in _inner(old)}

    def constant(x: object) -> object:
        if type(x) is not CodeType:
            return holder if type(x) is str and x == _HOOK else x
        if x.co_name in _COMPREHENSIONS:
            return _finished(x, x, holder)
        return originals.get((x.co_name, *x.co_positions()), x)

    return new.replace(co_consts=tuple(map(constant, new.co_consts)), co_qualname=old.co_qualname)
