"""Lower a function's syntax tree to a few kinds of node, whose tests and results are variables.

Whatever must stand in a statement of its own is moved there, with all that Python would evaluate
before it. So the order of evaluation stays. For `y = f(x) * g(x).item()` that is:

    t0 = f(x); t1 = g(x); t2 = t1.item(); y = t0 * t2
"""

import ast
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, NoReturn

from treefold._auto.choices import LOOKS_AT_FRAMES
from treefold._auto.source import Definition
from treefold._ir.reason import Cause, Reason
from treefold._lockstep.expressions import (
    GET,
    MUTATORS,
    SCOPES,
    SET,
    attribute_call,
    binds_names,
    bound_by,
    changes,
    copy_of_unpacked,
    free_names,
    has_to_move,
    makes_iterator,
    may_be_plain,
    places_of,
    stands_alone,
    stored,
    waits,
)
from treefold._state.code import words
from treefold._state.effects import Refused

_CONSUMERS = words("sum list tuple min max sorted")
_SEE_THE_FRAME = words("locals vars dir eval exec globals super") | LOOKS_AT_FRAMES
_SUSPEND_OR_BIND = ast.Await, ast.Yield, ast.YieldFrom, ast.NamedExpr


@dataclass(eq=False)
class Statement:
    """An assignment or an expression, which runs on stand-ins or else as part of a trace."""

    node: ast.stmt
    loads: tuple[str, ...]
    stores: tuple[str, ...]
    waits: bool = False
    """Whether the statements before it must have run, since it reads a value or changes a list."""
    written: str = ""
    """The variable whose object it changes in place, by an item or an operator such as `+=`."""
    changes: bool = False
    """Whether it calls a method that changes a container."""
    may_be_plain: bool = True
    copies: str = ""
    reads: str = ""
    """The variable `y`, if it is just `x = y` or `x = y.item()`."""
    appends: tuple[str, str] | None = None
    """The variables `x` and `y`, if it is just `x.append(y)`."""
    attribute: tuple[str, str, str] | None = None
    """For a call of `GET` or `SET`, its object's variable, its name and any value's variable."""
    hides_attribute: bool = False
    """Whether it has a call of `GET` further inside, which no trace can make."""
    steady: frozenset[str] = frozenset()
    """If it is in a loop, the variables that it reads and that no loop around it changes."""
    live: frozenset[str] = frozenset()
    """The variables that may be read after it, before they are assigned again."""
    iterates: bool = False
    """Whether it gives a `for` its iterable, which alone may be an iterator."""
    is_exhausted: bool = False
    """Whether all the items of its value are taken at once, if that is an iterator."""
    is_in_order: bool = False
    """Whether its calls have been tried abreast, and cannot run so."""
    is_atomic: bool = False
    """Whether it has been taken apart already, as far as can be."""
    parts: "Block | None" = None
    """The smaller statements that replace it, once it has failed to be traced."""
    is_opaque: bool = False
    """Whether it is atomic, and cannot be traced."""
    obstacle: Reason | None = None
    """Why not, if that took a try."""


class If(NamedTuple):
    test: str
    body: "Block"
    orelse: "Block"


@dataclass(eq=False)
class Repeat:
    """A `for` that puts its `items` into `variable`, or a `while` whose `head` sets that."""

    items: str | None
    head: "Block"
    variable: str
    body: "Block"
    orelse: "Block"
    live: frozenset[str] = frozenset()
    """The variables that an example may read once it has left the loop."""
    live_at_start: frozenset[str] = frozenset()
    """The variables that it may read from the start of a turn on, before it assigns them."""
    is_in_order: bool = False
    """Whether its turns have been tried abreast, and cannot or should not run so."""

    may_scan: bool = True
    """Whether it has not yet been found to be more than a scan."""

    @property
    def iterators(self) -> str:
        """The variable that holds the iterators of a `for`."""
        return f"{self.variable}*"


@dataclass(eq=False)
class Define:
    """A `def` or a `lambda` that is given a name."""

    name: str
    definition: Definition


class With(NamedTuple):
    manager: str
    body: "Block"


class Jump(NamedTuple):
    kind: type[ast.Break | ast.Continue | ast.Return | ast.Raise]
    result: str = ""


Block = list["Statement | If | Repeat | With | Jump | Define"]


@dataclass
class Lowerer:
    """Lowers the statements of one function, in this file, whose local variables are known."""

    variables: set[str]
    file: str
    _numbers: Iterator[int] = field(default_factory=count)
    _is_thorough: bool = False
    _exhausted: set[ast.expr] = field(default_factory=set)

    def function(self, body: Sequence[ast.stmt]) -> Block:
        for statement in body:
            self._require_known(statement)
        return self._block([*body, ast.copy_location(ast.Return(None), body[-1])])

    def parts(self, statement: Statement) -> Block:
        """Return a statement as smaller ones, each with at most one call, lookup or loop."""
        self._is_thorough, out = True, Block()
        try:
            self._simple(copy.deepcopy(statement.node), out, iterates=statement.iterates)
        finally:
            self._is_thorough = False
        return out

    def addition(self, total: str, is_in_place: bool, place: ast.AST) -> tuple[str, Block]:
        """Return a new variable, and a statement that adds it to a total."""
        term, out = self._new(place), Block()
        old = ast.copy_location(ast.Name(total, ast.Load()), place)
        in_place = ast.AugAssign(stored(old), ast.Add(), term)
        node = (
            in_place if is_in_place else ast.Assign([stored(old)], ast.BinOp(old, ast.Add(), term))
        )
        self._simple(ast.copy_location(node, place), out)
        return term.id, out

    def refuse(self, what: str, node: ast.AST) -> NoReturn:
        raise Refused(Reason(Cause.OTHER, what, f"{self.file}:{getattr(node, 'lineno', 0)}"))

    def _require_known(self, statement: ast.stmt) -> None:
        """Refuse what would mean something else once it is moved, or is given stand-ins."""
        nodes = list(ast.walk(statement))
        called = {x.func for x in nodes if isinstance(x, ast.Call)}
        for x in nodes:
            name = (
                x.id if isinstance(x, ast.Name) else x.attr if isinstance(x, ast.Attribute) else ""
            )
            is_mangled = name.startswith("__") and (type(x) is ast.Name or not name.endswith("__"))
            if is_mangled or name in (_SEE_THE_FRAME if type(x) is ast.Name else LOOKS_AT_FRAMES):
                self.refuse(f"uses {name}", x)
            if isinstance(x, ast.Attribute) and name in MUTATORS and x not in called:
                self.refuse(f"passes on a method {name}", x)
            if isinstance(x, _SUSPEND_OR_BIND):
                self.refuse(f"has the syntax {type(x).__name__}", x)
            for test, other in (
                zip(x.ops, x.comparators, strict=True) if type(x) is ast.Compare else ()
            ):
                if isinstance(test, ast.Is | ast.IsNot) and not isinstance(other, ast.Constant):
                    self.refuse("tests an identity", x)
            match x:
                case ast.Call(ast.Name(id), [ast.GeneratorExp() as items, *_]) if id in _CONSUMERS:
                    x.args[0] = ast.copy_location(ast.ListComp(items.elt, items.generators), items)

    def _block(self, statements: Sequence[ast.stmt]) -> Block:
        out = Block()
        for statement in statements:
            self._statement(statement, out)
        return out

    def _statement(self, node: ast.stmt, out: Block) -> None:
        match node:
            case ast.Assign() | ast.AugAssign() | ast.Expr():
                self._simple(node, out)
            case ast.AnnAssign(target, _, value) if value:
                self._simple(ast.copy_location(ast.Assign([target], value), node), out)
            case ast.FunctionDef(name, decorator_list=[]):
                out.append(self._defined(name, node))
            case ast.Pass() | ast.AnnAssign():
                pass
            case ast.If(test, body, orelse):
                out.append(If(self._test(test, out), self._block(body), self._block(orelse)))
            case ast.Assert(test):
                out.append(If(self._test(test, out), [], [Jump(ast.Raise)]))
            case ast.While(test, body, orelse):
                variable = self._test(test, head := Block())
                out.append(Repeat(None, head, variable, self._block(body), self._block(orelse)))
            case ast.For(target, items, body, orelse):
                iterable, item = self._iterable(items, out).id, self._new(items)
                first = ast.copy_location(ast.Assign([target], item), target)
                out.append(
                    Repeat(iterable, [], item.id, self._block([first, *body]), self._block(orelse))
                )
            case ast.With([ast.withitem(manager, None)], body):
                out.append(With(self._variable(manager, out).id, self._block(body)))
            case ast.Try(body, _, orelse, []):  # any error gives the batch to the tape
                out += self._block([*body, *orelse])
            case ast.Return(value):
                result = self._variable(value or ast.copy_location(ast.Constant(None), node), out)
                out.append(Jump(ast.Return, result.id))
            case ast.Break() | ast.Continue() | ast.Raise():
                out.append(Jump(type(node)))
            case _:
                self.refuse(f"has a statement {type(node).__name__}", node)

    def _simple(self, node: ast.stmt, out: Block, iterates: bool = False) -> None:
        """Add an assignment or an expression, with all that must be moved before it."""
        written = ""
        match node:
            case ast.Assign([ast.Name(name)], ast.Lambda() as function):
                return out.append(self._defined(name, function))
            case ast.Assign([ast.Subscript() as target]):
                node.value = self._variable(node.value, out)
                target.value = holder = self._variable(target.value, out)
                self._operands(target, out, everything=self._is_thorough)
                written = holder.id
            case ast.Assign([ast.Attribute() as target]):
                value = self._variable(node.value, out)
                target.value = self._variable(target.value, out)
                node = ast.copy_location(ast.Expr(attribute_call(SET, target, value)), node)
            case ast.AugAssign(ast.Attribute() as target, operator, value):
                target.value = self._variable(target.value, out)
                item = self._variable(attribute_call(GET, target), out)
                self._simple(
                    ast.copy_location(ast.AugAssign(stored(item), operator, value), node), out
                )
                return self._simple(ast.copy_location(ast.Assign([target], item), node), out)
            case ast.AugAssign(ast.Subscript() as target, operator, value):
                target.value = self._variable(target.value, out)
                self._operands(target, out, everything=True)
                item = self._variable(
                    ast.copy_location(
                        ast.Subscript(target.value, target.slice, ast.Load()), target
                    ),
                    out,
                )
                self._simple(
                    ast.copy_location(ast.AugAssign(stored(item), operator, value), node), out
                )
                return self._simple(
                    ast.copy_location(ast.Assign([copy.deepcopy(target)], item), node), out
                )
            case ast.AugAssign(ast.Name(name) as target, ast.MatMult() as operator, value):
                # Unlike the other operators, this one gives a tensor's variable a new one.
                product = ast.copy_location(
                    ast.BinOp(ast.Name(name, ast.Load()), operator, value), node
                )
                return self._simple(ast.copy_location(ast.Assign([target], product), node), out)
            case ast.AugAssign(ast.Name(written)):
                node.value = self._variable(node.value, out)
            case ast.Assign(targets) if all(map(binds_names, targets)):
                node.value = self._residue(node.value, out, iterates)
            case ast.Assign([ast.Tuple(targets)]) if ast.Starred not in map(type, targets):
                items = [self._new(x) for x in targets]
                unpacked = ast.Tuple([*map(stored, items)], ast.Store())
                self._simple(ast.copy_location(ast.Assign([unpacked], node.value), node), out)
                for place, item in zip(targets, items, strict=True):
                    self._simple(ast.copy_location(ast.Assign([place], item), node), out)
                return None
            case ast.Assign([_, _, *_] as targets):
                item = self._assign(self._new(node), node.value, out)
                for place in targets:
                    self._simple(ast.copy_location(ast.Assign([place], item), node), out)
                return None
            case ast.Expr():
                node.value = self._residue(node.value, out)
            case _:
                self.refuse("assigns to an item or an attribute beside a starred target", node)
        self._add(node, out, written, iterates)

    def _defined(self, name: str, function: Definition) -> Define:
        if function.args.defaults or any(function.args.kw_defaults):
            self.refuse("defines a function with default arguments", function)
        return Define(name, function)

    def _add(self, node: Any, out: Block, written: str, iterates: bool) -> None:
        loads = [x for x in free_names(node) if x in self.variables]
        targets = getattr(node, "targets", [node.target] if type(node) is ast.AugAssign else [])
        stores = [
            x.id
            for y in targets
            for x in ast.walk(y)
            if type(x) is ast.Name and type(x.ctx) is ast.Store
        ]
        statement = Statement(
            ast.fix_missing_locations(node), tuple(loads), tuple(dict.fromkeys(stores))
        )
        statement.waits, statement.written = iterates or waits(node.value), written
        statement.iterates, statement.is_atomic = iterates, self._is_thorough
        statement.may_be_plain = may_be_plain(node, iterates)
        statement.changes = changes(node)
        match node.value:
            case ast.Call(ast.Name(callee), [ast.Name(holder), ast.Constant(name), *value]) if (
                callee in (GET, SET)
            ):
                statement.attribute = holder, str(name), value[0].id if value else ""  # type: ignore[attr-defined]
            case _:
                statement.hides_attribute = GET in free_names(node)
        are_unpacked = [isinstance(x, ast.Tuple | ast.List) for x in targets]
        statement.is_exhausted = are_unpacked == [True] or node.value in self._exhausted
        match node:
            case ast.Assign([ast.Name()], ast.Name(name)) if loads:
                statement.copies = name
            case ast.Assign([ast.Name()], ast.Call(ast.Attribute(ast.Name(name), "item"), [], [])):
                statement.reads = name if loads else ""
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(), "append"), [ast.Name()], [])):
                statement.appends = (loads[0], loads[1]) if len(loads) == 2 else None
        out.append(statement)

    def _new(self, place: ast.AST) -> ast.Name:
        self.variables.add(name := f"_treefold_{next(self._numbers)}")
        return ast.copy_location(ast.Name(name, ast.Load()), place)

    def _assign(
        self, variable: ast.Name, value: ast.expr, out: Block, iterates: bool = False
    ) -> ast.Name:
        self._simple(ast.copy_location(ast.Assign([stored(variable)], value), value), out, iterates)
        return variable

    def _variable(self, value: ast.expr, out: Block, iterates: bool = False) -> ast.Name:
        """Return a local variable that holds an expression's value."""
        if isinstance(value, ast.Name) and value.id in self.variables:
            return value
        return self._assign(self._new(value), value, out, iterates)

    def _iterable(self, items: ast.expr, out: Block) -> ast.Name:
        is_range = isinstance(items, ast.Call) and getattr(items.func, "id", "") == "range"
        if is_range:  # which no trace can give, though one may give its bounds
            self._operands(items, out, everything=True)
        elif makes_iterator(items):
            for slot in places_of(items):
                slot.put(self._iterable(slot.value, out))
        return self._variable(items, out, iterates=is_range or makes_iterator(items))

    def _test(self, test: ast.expr, out: Block) -> str:
        return self._variable(test, out).id

    def _residue(self, value: ast.expr, out: Block, iterates: bool = False) -> ast.expr:
        """Move out of an expression what must stand alone, and return what is left of it."""
        if isinstance(value, ast.IfExp):
            test, result = self._test(value.test, out), self._new(value)
            out.append(branch := If(test, [], []))
            self._assign(result, value.body, branch.body)
            self._assign(result, value.orelse, branch.orelse)
            return result
        if isinstance(value, ast.BoolOp):
            result = self._assign(self._new(value), value.values[0], out)
            for operand in value.values[1:]:
                out.append(branch := If(result.id, [], []))
                out = branch.body if isinstance(value.op, ast.And) else branch.orelse
                self._assign(result, operand, out)
            return result
        if isinstance(value, ast.ListComp) and self._is_thorough:
            return self._unrolled(value, out)
        match value:
            case ast.Call(ast.Name(callee), [holder, _]) if callee == GET:
                value.args[0] = self._variable(holder, out)
        if not (iterates and makes_iterator(value)):
            self._operands(value, out, everything=self._is_thorough or waits(value))
        return value

    def _operands(self, value: ast.expr, out: Block, everything: bool) -> None:
        """Move an expression's operands into variables, up to the last one that needs that."""
        slots = list(places_of(value))
        match value:
            case ast.Call(ast.Name(name), [items], []) if name in _CONSUMERS - self.variables:
                self._exhausted.add(items)
            case ast.List([ast.Starred(items)]):
                self._exhausted.add(items)
        needs = [i for i, x in enumerate(slots) if everything or has_to_move(x.value)]
        for place, slot in enumerate(slots[: needs[-1] + 1] if needs else ()):
            if place < needs[-1] and (copied := copy_of_unpacked(slot, value)):
                slot.put(self._variable(copied, out))  # a later operand may change the original
            if isinstance(slot.value, ast.Constant | ast.Name):
                continue
            is_last = place == needs[-1] and not (everything or stands_alone(slot.value))
            slot.put((self._residue if is_last else self._variable)(slot.value, out))

    def _unrolled(self, value: ast.ListComp, out: Block) -> ast.Name:
        """Add the loops that a list comprehension stands for, and return the list's variable."""
        inner = [x for x in ast.walk(value) if isinstance(x, SCOPES) and x is not value]
        own = bound_by(value)
        if any(own & bound_by(x) for x in inner):
            self.refuse("has comprehensions that hide one another's variables", value)
        names, first = {name: self._new(value).id for name in own}, value.generators[0].iter
        for x in set(ast.walk(value)) - set(ast.walk(first)):
            if isinstance(x, ast.Name):
                x.id = names.get(x.id, x.id)
        result = self._assign(
            self._new(value), ast.copy_location(ast.List([], ast.Load()), value), out
        )
        body: ast.stmt = ast.Expr(
            ast.Call(ast.Attribute(result, "append", ast.Load()), [value.elt], [])
        )
        for loop in reversed(value.generators):
            for test in reversed(loop.ifs):
                body = ast.If(test, [body], [])
            body = ast.For(loop.target, loop.iter, [body], [])
        self._is_thorough = False  # its body may yet be traced whole
        self._statement(ast.fix_missing_locations(ast.copy_location(body, value)), out)
        self._is_thorough = True
        return result
