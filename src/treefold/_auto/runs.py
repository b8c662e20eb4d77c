"""Cut the runs of tensor statements out of a recursive function, so that each can be one call.

Such a function cannot be traced whole, and its cell is often written in line. Each run becomes a
function of the variables that it reads, and stays in place too, for when that is not traced:

    if (found := hook(0, self, left, right)) is None:
        gates = self.gates(torch.cat([left, right]))
        h = gates[:4].sigmoid() * gates[4:].tanh()
    else:
        (h,) = found

A run may start by making a tensor of the example's data, as in `embed(torch.tensor(node.word))`.
Its last argument is then that data, its dtype and its device, so that no real tensor is made.
"""

import ast
import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import filterfalse
from types import CodeType
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor

from treefold._state.code import words

_MIN_OPERATIONS = 3
_FOUND, _DATA = "_treefold_found", "_treefold_data"
_OPTIONS = "dtype", "device"
_READS = words("item tolist numpy int float bool")
_SEE_VARIABLES = words("locals vars eval exec super")
_LOOKUPS = (ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.List, ast.expr_context)
_STRAIGHT = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Starred, ast.Tuple),
    *(ast.List, ast.Call, ast.keyword, ast.BinOp, ast.UnaryOp, ast.Compare),
    *(ast.expr_context, ast.operator, ast.unaryop, ast.cmpop),
)


class Run(NamedTuple):
    definition: ast.FunctionDef
    takes_data: bool
    """Whether its last parameter is what `torch.tensor` gives for its last argument."""


def with_runs_apart(
    function: ast.FunctionDef, code: CodeType, is_method: bool, hook: Callable[[], ast.expr]
) -> list[Run]:
    """Rewrite a function if it calls itself, and return the definitions of its runs.

    `hook` makes an expression for what is called with a run's number and its arguments.
    """
    cutter = _Cutter(function, code, is_method)
    is_recursive = any(map(cutter.is_recursion, ast.walk(function)))
    if not is_recursive or not _SEE_VARIABLES.isdisjoint(code.co_names):
        return []
    runs = [(block, run) for block in _blocks(function) for run in cutter.runs_in(block)]
    # A variable is dead after a run unless something reads it that no run has just assigned it for.
    loads = cutter.reads.copy()
    for _, run in runs:
        loads.subtract(name for name, is_own in _reads(run) if is_own)
    found = []
    for block, run in runs:
        start, before = block.index(run[0]), _data_apart(run[0])
        inputs = list(
            dict.fromkeys(x for x, is_own in _reads(run) if not is_own and x in cutter.variables)
        )
        inputs += [_DATA] * len(before)
        outputs = [x for x in dict.fromkeys(_stores(run)) if loads[x] > 0]
        outputs.sort(key=lambda x: -loads[x])  # later results may go unread at no cost
        found.append(Run(_definition(function.name, run, inputs, outputs), bool(before)))
        guarded = _guarded(run, hook(), len(found) - 1, inputs, outputs)
        block[start : start + len(run)] = [*before, guarded]
    return found


class _Cutter:
    def __init__(self, function: ast.FunctionDef, code: CodeType, is_method: bool) -> None:
        self._name, self._self = (
            function.name,
            code.co_varnames[0] if is_method and code.co_argcount else "",
        )
        self.reads = Counter(x.id for x in ast.walk(function) if _is_read(x))
        """How many places read each name."""
        self.reads.update(x.target.id for x in ast.walk(function) if _is_augmented(x))  # type: ignore[attr-defined]
        self.reads.update(dict.fromkeys(code.co_cellvars, 1))  # which closures may read later
        self.variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._data = {*code.co_varnames, *code.co_cellvars} - {self._self}
        self._outer = {
            x
            for y in ast.walk(function)
            if isinstance(y, ast.Global | ast.Nonlocal)
            for x in y.names
        }

    def is_recursion(self, node: ast.AST) -> bool:
        is_call_of_self = type(node) is ast.Call and getattr(node.func, "id", None) == self._self
        return is_call_of_self or self._name in (getattr(node, "id", ""), getattr(node, "attr", ""))

    def runs_in(self, block: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
        runs = [list[ast.stmt]()]
        for statement in block:
            is_straight = self._is_straight(statement)
            if not is_straight or _first_tensor(statement):
                runs.append([])
            if is_straight:
                runs[-1].append(statement)
        for run in runs:
            if run and self._keeps_its_tensor(run):
                del run[0]
            if _operations(run) >= _MIN_OPERATIONS:
                yield run

    def _keeps_its_tensor(self, run: Sequence[ast.stmt]) -> bool:
        """Tell whether the tensor that a run makes of data is a variable that other code reads."""
        if not _first_tensor(run[0]):
            return False
        own = Counter(name for name, is_own in _reads(run) if is_own)
        is_bare = getattr(run[0], "value", None) is _first_tensor(run[0])
        return is_bare and any(self.reads[x] > own[x] for x in _stores(run[:1]))

    def _is_straight(self, statement: ast.stmt) -> bool:
        """Tell whether a statement looks like nothing but tensor code. A wrong guess costs time."""
        if not (isinstance(statement, ast.Assign | ast.Return) and _operations([statement])):
            return False
        tensor = None if "torch" in self.variables else _first_tensor(statement)
        apart = set(ast.walk(tensor)) if tensor else set()
        for x in filterfalse(apart.__contains__, list(ast.walk(statement))[1:]):
            name = getattr(x, "attr", getattr(x, "id", ""))
            is_stored = type(getattr(x, "ctx", None)) is ast.Store
            is_of_data = type(x) is ast.Attribute and getattr(x.value, "id", "") in self._data
            if (
                not isinstance(x, _STRAIGHT)
                or self.is_recursion(x)
                or (
                    is_stored
                    and (isinstance(x, ast.Attribute | ast.Subscript) or name in self._outer)
                )
                or (is_of_data and not hasattr(Tensor, name))
                or name in _READS
                or name.endswith("ensor")  # a tensor of data is cheaper as a constant
                or name.startswith("__")
            ):
                return False
        return True


def _first_tensor(statement: ast.stmt) -> ast.Call | None:
    """Find a call `torch.tensor(data)` whose data may be looked up before all of its statement."""
    node = getattr(statement, "value", None)
    while type(node) is ast.Call:
        if type(node.func) is ast.Attribute and not _is_lookup(node.func):
            node = node.func.value
        elif not (_is_lookup(node.func) and node.args):
            break
        elif ast.unparse(node.func) == "torch.tensor":
            is_usual = len(node.args) == 1 and all(x.arg in _OPTIONS for x in node.keywords)
            given = [*node.args, *[x.value for x in node.keywords]]
            return node if is_usual and all(map(_is_lookup, given)) else None
        else:
            node = node.args[0]
    return None


def _is_lookup(node: ast.expr) -> bool:
    return all(isinstance(x, _LOOKUPS) for x in ast.walk(node))


def _data_apart(statement: ast.stmt) -> list[ast.stmt]:
    """Give a statement's `_first_tensor` a variable as its data, and return what assigns that."""
    if not (call := _first_tensor(statement)):
        return []
    before: Any = _parsed(f"{_DATA} = _, None, None", statement)
    given = {x.arg: x.value for x in call.keywords}
    before.value.elts[:] = call.args[0], *[given.get(x, before.value.elts[1]) for x in _OPTIONS]
    new: Any = _parsed(f"_({_DATA}[0], dtype={_DATA}[1], device={_DATA}[2])", statement)
    call.args, call.keywords = new.value.args, new.value.keywords
    return [before]


class _TensorGiven(ast.NodeTransformer):
    """Replaces `torch.tensor` of a run's data with the parameter, which is that tensor already."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node.args:
            case [ast.Subscript(ast.Name(name) as variable)] if name == _DATA:
                return variable
        return self.generic_visit(node)


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    """Yield the lists of a function's own statements, but for those whose errors it may catch."""
    for name in ("body", "orelse"):
        yield (block := getattr(node, name, []))
        for x in block:
            if isinstance(x, ast.If | ast.For | ast.While):
                yield from _blocks(x)


def _operations(statements: Sequence[ast.stmt]) -> int:
    return sum(isinstance(x, ast.Call | ast.BinOp) for y in statements for x in ast.walk(y))


def _is_read(node: ast.AST) -> TypeGuard[ast.Name]:
    return type(node) is ast.Name and type(node.ctx) is not ast.Store


def _is_augmented(node: ast.AST) -> bool:
    return type(node) is ast.AugAssign and type(node.target) is ast.Name


def _stores(statements: Sequence[ast.stmt]) -> list[str]:
    names = [x for y in statements for x in ast.walk(y) if type(x) is ast.Name]
    return [x.id for x in names if not _is_read(x)]


def _reads(run: Sequence[ast.stmt]) -> Iterator[tuple[str, bool]]:
    """Yield each name that a run reads, and whether it has assigned that itself by then."""
    for place, statement in enumerate(run):
        own = _stores(run[:place])
        yield from ((x.id, x.id in own) for x in ast.walk(statement) if _is_read(x))


def _parsed(source: str, place: ast.stmt) -> ast.stmt:
    (statement,) = ast.parse(source).body
    for x in ast.walk(statement):
        ast.copy_location(x, place)
    return statement


def _definition(
    name: str, run: Sequence[ast.stmt], inputs: Sequence[str], outputs: Sequence[str]
) -> ast.FunctionDef:
    """Make the function for a run. It gives a tuple of the outputs, or of what the run returns."""
    definition = _parsed(f"def {name}({', '.join(inputs)}): return ({_tuple(outputs)})", run[0])
    assert isinstance(definition, ast.FunctionDef)
    definition.body[:0] = body = [_TensorGiven().visit(x) for x in copy.deepcopy(list(run))]
    for x in body:
        if isinstance(x, ast.Return) and x.value:
            x.value = ast.copy_location(ast.Tuple([x.value], ast.Load()), x.value)
    return definition


def _guarded(
    run: list[ast.stmt], hook: ast.expr, number: int, inputs: Sequence[str], outputs: Sequence[str]
) -> ast.stmt:
    has_return = any(isinstance(x, ast.Return) for x in run)
    then = f"return {_FOUND}[0]" if has_return else f"({_tuple(outputs)}) = {_FOUND}"
    test = f"({_FOUND} := _({number}, {_tuple(inputs)})) is None"
    branch = _parsed(f"if {test}: pass\nelse: {then}; {_FOUND} = None", run[0])
    branch.test.left.value.func, branch.body = hook, run  # type: ignore[attr-defined]
    return branch


def _tuple(names: Sequence[str]) -> str:
    return "".join(f"{x}, " for x in names)
