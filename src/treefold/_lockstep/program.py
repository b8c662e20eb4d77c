"""A function in the form that lockstep runs, with the code that is compiled from its statements."""

import ast
import builtins
import copy
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from treefold._auto.choices import RESUMES
from treefold._auto.source import Definition, definition_of
from treefold._ir.reason import Cause, Reason
from treefold._lockstep.expressions import (
    SCOPES,
    ReadsAsCalls,
    assigned_attributes,
    free_names,
    only_indices,
)
from treefold._lockstep.independence import Roles, roles_of
from treefold._lockstep.lifetimes import note_live, note_steady
from treefold._lockstep.syntax import Block, Define, Lowerer, Repeat, Statement
from treefold._ops.target import Target
from treefold._state.effects import Refused

Owner = TypeVar("Owner", bound="LoweredFunction")
Key = TypeVarTuple("Key")
Made = TypeVar("Made")


class PlainCode(NamedTuple):
    """Code for stand-ins. It takes a value for each of `names`, local or not."""

    names: Sequence[str]
    function: Callable[..., Any]


class Lookup(NamedTuple):
    """An expression such as `states[-1]` or `self.cell`, which takes a part of a local variable."""

    root: str
    text: str
    code: PlainCode
    place: PlainCode | None
    """Gives the index, if it is `x[i]` in a loop that changes `i` and leaves `x` as it is."""


@dataclass(eq=False)
class RegionCode:
    """A run of statements, as a function that can be traced."""

    target: Target
    inputs: Sequence[str]
    """The variables that it takes. The values of its lookups come after those."""
    outputs: Sequence[str]
    """The variables that it gives: those that it assigns, and that may be read later."""
    indices: Collection[int]
    """The places of the arguments that it only indexes by or measures. A list may be a tensor."""
    failure: Reason | None = None


def _once(
    method: Callable[[Owner, *Key], Made],
) -> Callable[[Owner, *Key], Made]:
    """Keep a method's results with its object. Compiling is too slow for each turn of a loop."""

    def remembered(self: Owner, /, *key: *Key) -> Made:
        if (method, key) not in self._made:
            self._made[method, key] = method(self, *key)
        found: Made = self._made[method, key]
        return found

    return remembered


class LoweredFunction:
    """One function, or one that is defined inside it and reads the variables that are `captured`.

    Making it raises `Refused` if the function cannot be lowered.
    """

    def __init__(
        self,
        function: FunctionType,
        definition: Definition,
        attributes: Collection[str],
        outer: Collection[str] = (),
    ) -> None:
        self.function, self.code, self._attributes = function, function.__code__, attributes
        self.assigned = assigned_attributes(definition)
        """The attributes that it assigns. They must be among `attributes` before it runs."""
        definition = ReadsAsCalls(attributes).visit(definition) if attributes else definition
        self._file, body = os.path.basename(self.code.co_filename), definition.body
        body = body if isinstance(body, list) else [ast.copy_location(ast.Return(body), body)]
        arguments = [x for x in ast.walk(_bare(definition.args)) if isinstance(x, ast.arg)]
        self.parameters = [x.arg for x in arguments]
        own = {*self.parameters, *(x for y in body for x in _assigned(y))}
        self.captured = [x for x in _names_in(body) if x in outer and x not in own]
        self.variables = own.union(self.captured)
        inner = [x for y in body for x in ast.walk(y) if isinstance(x, Definition)]
        self.has_closures = bool(inner)
        self._kept = frozenset(self.variables.intersection(_names_in(inner)))
        self._lowering = Lowerer(self.variables, self._file)
        self.body = self._lowering.function(body)
        note_live(self.body, self._kept, self._kept)
        note_steady(self.body)
        self._binder = self._compiled(definition.args, [_returning(self.parameters)], ())
        self._made: dict[object, Any] = {}
        self._is_inner = bool(outer)

    @staticmethod
    def of(function: FunctionType, attributes: Collection[str]) -> "LoweredFunction":
        code = function.__code__
        if code.co_flags & RESUMES or not (found := definition_of(code)):
            what = "is a generator" if code.co_flags & RESUMES else "has no source"
            raise Refused(Reason(Cause.OTHER, f"calls {code.co_name}, which {what}"))
        return LoweredFunction(function, found[0], attributes)

    @_once
    def inner(self, node: Define) -> "LoweredFunction":
        return LoweredFunction(
            self.function, copy.deepcopy(node.definition), self._attributes, self.variables
        )

    def binder(self, lift: Callable[[object], object]) -> Callable[..., tuple[Any, ...]]:
        """Return a function that takes this one's arguments, and gives its parameters' values."""
        if self._is_inner:
            return FunctionType(self._binder, {})
        defaults = tuple(map(lift, self.function.__defaults__ or ()))
        bind = FunctionType(self._binder, {}, None, defaults)
        bind.__kwdefaults__ = {k: lift(x) for k, x in (self.function.__kwdefaults__ or {}).items()}
        return bind

    def outer(self, name: str) -> object:
        """Return the value of a name that is not local."""
        function, free = self.function, self.function.__code__.co_freevars
        if name in free and function.__closure__:
            return function.__closure__[free.index(name)].cell_contents
        return function.__globals__[name] if name in function.__globals__ else vars(builtins)[name]

    def line(self, statement: Statement) -> str:
        return f"{self._file}:{statement.node.lineno}"

    def parts(self, statement: Statement) -> Block:
        if statement.parts is None:
            note_live(parts := self._lowering.parts(statement), statement.live, self._kept)
            statement.parts = parts
        return statement.parts

    @_once
    def roles(self, loop: Repeat) -> Roles | None:
        return roles_of(loop) if loop.items else None

    @_once
    def addition(self, loop: Repeat, total: str, is_in_place: bool) -> tuple[str, Block]:
        """Return a variable for the sum of a loop's terms, and code that adds that to a total."""
        first = next(x for x in loop.body if type(x) is Statement)
        term, block = self._lowering.addition(total, is_in_place, first.node)
        note_live(block, loop.live_at_start, self._kept)
        return term, block

    @_once
    def plain(self, statement: Statement) -> PlainCode:
        """Return a statement's code for stand-ins. It gives the value or values it assigns."""
        body = [statement.node, _giving(statement.stores)]
        return self._for_stand_ins(free_names(statement.node), body)

    @_once
    def call(self, statement: Statement) -> PlainCode | None:
        """If a statement is one call, return code that gives its callee, arguments and keywords."""
        call = getattr(statement.node, "value", None)
        if not isinstance(call, ast.Call) or statement.written:
            return None
        keys = [x.arg and ast.Constant(x.arg) for x in call.keywords]
        keywords = ast.Dict(keys, [x.value for x in call.keywords])  # type: ignore[arg-type]
        parts = ast.Tuple([call.func, ast.Tuple(call.args, ast.Load()), keywords], ast.Load())
        return self._for_stand_ins(free_names(call), [ast.Return(parts)])

    @_once
    def assignment(self, statement: Statement) -> Callable[[object], object]:
        """Return code that takes the value of a statement's call, and gives what that assigns."""
        targets, value = getattr(statement.node, "targets", None), ast.Name("_", ast.Load())
        body = [ast.Assign(targets, value)] if targets else []
        return self._for_stand_ins(["_"], [*body, _giving(statement.stores)]).function

    @_once
    def lookups(self, statement: Statement) -> list[Lookup]:
        """List the longest lookups in a statement, and after each the shorter ones inside it."""

        def is_row(x: ast.expr) -> bool:
            is_steady = type(x) is ast.Subscript and getattr(x.value, "id", "") in statement.steady
            return is_steady and not statement.steady.issuperset(free_names(x.slice))  # type: ignore[attr-defined]

        own = {ast.dump(x): (root, x) for root, x in _lookups(statement.node)}
        return [
            Lookup(root, text, self._giving(x), self._giving(x.slice) if is_row(x) else None)  # type: ignore[attr-defined]
            for text, (root, x) in own.items()
            if root in self.variables
        ]

    @_once
    def inputs(self, statement: Statement, looked_up: tuple[str, ...]) -> list[str]:
        """List the variables that a statement reads, apart from the lookups with these texts."""
        node = _Replacing(dict.fromkeys(looked_up, "_")).visit(copy.deepcopy(statement.node))
        return [x for x in free_names(node) if x in statement.loads]

    @_once
    def augmented(self, statements: tuple[Statement, ...]) -> list[str]:
        """List the variables that some statements assign only by an operator such as `+=`."""
        assigned = {name for x in statements for name in x.stores if name != x.written}
        names = dict.fromkeys(x.written for x in statements if x.written in x.stores)
        return [x for x in names if x not in assigned]

    @_once
    def region(
        self,
        statements: tuple[Statement, ...],
        looked_up: tuple[tuple[Statement, str], ...],
        in_place: tuple[str, ...],
    ) -> RegionCode:
        """Return the region for a run of statements.

        It is given the values of the lookups with these texts. The variables `in_place` hold
        tensors, which an operator such as `+=` changes without giving them another.
        """
        given = {key: f"_treefold_given_{i}" for i, key in enumerate(looked_up)}
        body, inputs, stored = list[ast.stmt](), dict[str, None](), dict[str, None]()
        for statement in statements:
            own = {text: name for (x, text), name in given.items() if x is statement}
            body.append(_Replacing(own).visit(copy.deepcopy(statement.node)))
            names = [x for x in free_names(body[-1]) if x in self.variables and x not in stored]
            inputs |= dict.fromkeys(names)
            stored |= dict.fromkeys(statement.stores)
        outputs = [x for x in stored if x in statements[-1].live and x not in in_place]
        outer = {x for node in body for x in free_names(node)} - self.variables
        free = [x for x in self.function.__code__.co_freevars if x in outer]
        code = self._compiled(
            _taking([*inputs, *given.values()]), [*body, _returning(outputs)], free
        )
        cells = dict(
            zip(self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True)
        )
        closure = tuple([cells[x] for x in code.co_freevars])
        function = FunctionType(code, self.function.__globals__, None, None, closure)
        label = f"{self.function.__name__} at {self.line(statements[0])}"
        used = only_indices([*body, _returning(outputs)])
        indices = [i for i, x in enumerate([*inputs, *given.values()]) if x in used]
        return RegionCode(Target(function, label, is_traced=True), [*inputs], outputs, indices)

    def _giving(self, value: ast.expr) -> PlainCode:
        return self._for_stand_ins(free_names(value), [ast.Return(value)])

    def _for_stand_ins(self, names: Sequence[str], body: list[ast.stmt]) -> PlainCode:
        return PlainCode(names, FunctionType(self._compiled(_taking(names), body, ()), {}))

    def _compiled(
        self, args: ast.arguments, body: list[ast.stmt], free: Collection[str]
    ) -> CodeType:
        """Compile a function that has the file, the lines and the name of the whole one."""
        code = self.function.__code__
        tree: Any = ast.parse(f"def outer({', '.join(free)}):\n def _treefold_inner(): pass")
        inner = ast.increment_lineno(tree, code.co_firstlineno - 1).body[0].body[0]
        inner.args, inner.body = args, body
        found = compile(
            ast.fix_missing_locations(tree), code.co_filename, "exec", dont_inherit=True
        )
        for _ in range(2):
            found = next(x for x in found.co_consts if type(x) is CodeType)
        return found.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def _bare(args: ast.arguments) -> ast.arguments:
    """Take the defaults and annotations, which were evaluated long ago, off some parameters."""
    args.defaults, args.kw_defaults = [], [None] * len(args.kwonlyargs)
    for x in ast.walk(args):
        if isinstance(x, ast.arg):
            x.annotation = None
    return args


def _taking(names: Sequence[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(x) for x in names], None, [], [], None, [])


def _returning(names: Sequence[str]) -> ast.stmt:
    return ast.Return(ast.Tuple([ast.Name(x, ast.Load()) for x in names], ast.Load()))


def _giving(names: Sequence[str]) -> ast.stmt:
    return ast.Return(ast.Name(names[0], ast.Load())) if len(names) == 1 else _returning(names)


def _names_in(nodes: Sequence[ast.AST]) -> list[str]:
    return list({x.id: None for node in nodes for x in ast.walk(node) if type(x) is ast.Name})


def _assigned(node: ast.AST) -> Iterator[str]:
    """Yield the names that a statement makes local to its function."""
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, ast.ExceptHandler | ast.FunctionDef) and node.name:
        yield node.name
    if not isinstance(node, ast.comprehension | ast.FunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from _assigned(child)


def _lookups(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(node, ast.expr) and not isinstance(node, ast.Name) and (root := _root(node)):
        yield root, node
    for child in () if isinstance(node, SCOPES) else ast.iter_child_nodes(node):
        yield from _lookups(child)


def _root(node: ast.expr) -> str | None:
    """Return the variable that an expression only takes a part or the length of, if any."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(_, name) if name.startswith("__"):
            return None
        case ast.Attribute(holder, _, ast.Load()) | ast.Call(ast.Name("len"), [holder], []):
            return _root(holder)
        case ast.Subscript(holder, index, ast.Load()):
            calls = [x for x in ast.walk(index) if isinstance(x, (ast.Call, *SCOPES))]
            return None if any(_root(x) is None for x in calls) else _root(holder)
    return None


class _Replacing(ast.NodeTransformer):
    """Puts a variable in the place of each expression that has one of some texts."""

    def __init__(self, names: dict[str, str]) -> None:
        self._names = names

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, SCOPES) or not self._names:
            return node
        if name := self._names.get(ast.dump(node)):
            return ast.copy_location(ast.Name(name, ast.Load()), node)
        return self.generic_visit(node)
