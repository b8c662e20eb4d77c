"""Answer questions about expressions: their operands, their names, and what they may do."""

import ast
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from treefold._state.code import words

ITERATORS = words("zip enumerate reversed")
_CONVERSIONS, _READS = words("int float bool"), words("item tolist numpy")
_JOINS = words("stack cat")
MUTATORS = words("append extend insert pop remove clear sort reverse update setdefault popitem")
MUTATORS |= words("fill put resize partition setfield setflags byteswap")  # of NumPy's arrays
_WRITE_FILES = words("tofile dump")
SCOPES = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.Lambda
_NOT_PLAIN = ast.Lambda, ast.GeneratorExp, ast.Set, ast.SetComp  # which outlive it, or change


GET, SET = "_treefold_get", "_treefold_set"
"""The callees that stand for a read and an assignment of an attribute which examples assign."""


class OperandPlace(NamedTuple):
    """The place of one operand in a syntax tree."""

    holder: ast.AST | list[Any]
    key: Any

    @property
    def value(self) -> ast.expr:
        holder, key = self
        return holder[key] if isinstance(holder, list) else getattr(holder, key)  # type: ignore[no-any-return]

    def put(self, value: ast.expr) -> None:
        if isinstance(self.holder, list):
            self.holder[self.key] = value
        else:
            setattr(self.holder, self.key, value)


def places_of(node: ast.expr) -> Iterator[OperandPlace]:
    """Yield the operands that are always evaluated, in that order. A callee's name is none."""
    found: list[OperandPlace] = []
    match node:
        case ast.Call(function, args, keywords):
            if not _is_dotted_name(function):
                is_method = isinstance(function, ast.Attribute)
                found.append(
                    OperandPlace(function, "value") if is_method else OperandPlace(node, "func")
                )
            found += [
                *(OperandPlace(args, i) for i in range(len(args))),
                *(OperandPlace(x, "value") for x in keywords),
            ]
        case ast.Compare(_, [_], others):
            found = [OperandPlace(node, "left"), OperandPlace(others, 0)]
        case ast.Tuple(items) | ast.List(items):
            found = [OperandPlace(items, i) for i in range(len(items))]
        case ast.Dict(keys, items):
            found = [OperandPlace(x, i) for i in range(len(keys)) for x in (keys, items)]
        case (
            ast.BinOp()
            | ast.UnaryOp()
            | ast.Subscript()
            | ast.Slice()
            | ast.Attribute()
            | ast.Starred()
        ):
            found = [
                OperandPlace(node, name)
                for name, x in ast.iter_fields(node)
                if isinstance(x, ast.expr)
            ]
    for slot in found:
        is_index = isinstance(node, ast.Subscript) and slot.key == "slice"
        if isinstance(slot.value, ast.Starred | ast.Slice) or (
            is_index and type(slot.value) is ast.Tuple
        ):
            yield from places_of(slot.value)
        elif slot.value is not None:
            yield slot


def copy_of_unpacked(slot: OperandPlace, parent: ast.expr) -> ast.expr | None:
    """If an operand is unpacked by `*` or `**`, return an expression for a copy of its items."""
    if isinstance(slot.holder, ast.Starred):
        items = ast.List([ast.Starred(slot.value, ast.Load())], ast.Load())
        return ast.copy_location(items, parent)
    is_merged = (
        isinstance(parent, ast.Dict) and slot.holder is parent.values and not parent.keys[slot.key]
    )
    if is_merged or (isinstance(slot.holder, ast.keyword) and not slot.holder.arg):
        return ast.copy_location(ast.Dict([None], [slot.value]), parent)
    return None


def _is_dotted_name(node: ast.expr) -> bool:
    return _is_dotted_name(node.value) if type(node) is ast.Attribute else type(node) is ast.Name


def changes(node: ast.AST) -> bool:
    return any(type(x) is ast.Attribute and x.attr in MUTATORS for x in ast.walk(node))


def waits(node: ast.expr) -> bool:
    """Tell whether an expression reads a tensor, changes a container or joins a list's tensors."""
    match node:
        case ast.Call(ast.Attribute(_, name), args):
            joins = name in _JOINS and any(type(x) is ast.Name for x in args[:1])
            return joins or name in _READS or name in MUTATORS
        case ast.Call(ast.Name(name), args):
            return (
                name in _CONVERSIONS
                or name in (GET, SET)
                or (name == "sum" and any(type(x) is ast.Name for x in args))
            )
        case ast.UnaryOp(ast.Not()):
            return True
    return False


def stands_alone(node: ast.expr) -> bool:
    return isinstance(node, ast.IfExp | ast.BoolOp) or waits(node)


def has_to_move(node: ast.expr) -> bool:
    return stands_alone(node) or any(has_to_move(x.value) for x in places_of(node))


def makes_iterator(node: ast.expr) -> bool:
    is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    return is_call and node.func.id in ITERATORS  # type: ignore[attr-defined]


def may_be_plain(node: Any, iterates: bool) -> bool:
    """Tell whether a statement that fails on stand-ins leaves them as they were, to be traced."""
    nodes = list(ast.walk(node))
    consumed = {y for x in nodes if isinstance(x, ast.comprehension) for y in ast.walk(x.iter)}
    made = [x for x in nodes if isinstance(x, ast.Name) and x.id in ITERATORS and x not in consumed]
    if any(isinstance(x, ast.Attribute) and x.attr.startswith("__") for x in nodes):
        return False  # a stand-in has special attributes of its own
    if any(getattr(x, "attr", "") in _WRITE_FILES or getattr(x, "arg", "") == "out" for x in nodes):
        return False
    if (made and not iterates) or any(isinstance(x, _NOT_PLAIN) for x in nodes):
        return False
    return waits(node.value) or not changes(node)


def assigned_attributes(definition: ast.AST) -> dict[str, set[str]]:
    """Map each attribute that a function assigns to the variables from which it is reached."""
    found: dict[str, set[str]] = {}
    for node in ast.walk(definition):
        if isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store:
            root = node.value
            while isinstance(root, ast.Attribute | ast.Subscript):
                root = root.value
            found.setdefault(node.attr, set()).add(getattr(root, "id", ""))
    return found


def attribute_call(callee: str, attribute: ast.Attribute, *value: ast.expr) -> ast.expr:
    """Return the call of `GET` or `SET` for an attribute."""
    args = [attribute.value, ast.Constant(attribute.attr), *value]
    call = ast.Call(ast.Name(callee, ast.Load()), args, [])
    return ast.fix_missing_locations(ast.copy_location(call, attribute))


class ReadsAsCalls(ast.NodeTransformer):
    """Turns each read of an attribute with one of some names into a call of `GET`."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        is_read = type(node.ctx) is ast.Load and node.attr in self._names
        return attribute_call(GET, node) if is_read else node


def only_indices(statements: Sequence[ast.stmt]) -> set[str]:
    """Return the names that stand as a whole index, and otherwise only in `len`."""
    indices, lengths, names = set[ast.Name](), set[ast.Name](), list[ast.Name]()
    for node in [x for statement in statements for x in ast.walk(statement)]:
        match node:
            case ast.Subscript(_, ast.Name() as name):
                indices.add(name)
            case ast.Call(ast.Name("len"), [ast.Name() as name]):
                lengths.add(name)
            case ast.Name():
                names.append(node)
    return {x.id for x in indices} - {x.id for x in names if x not in indices | lengths}


def binds_names(target: ast.expr) -> bool:
    if isinstance(target, ast.Tuple | ast.List):
        return all(map(binds_names, target.elts))
    return isinstance(target.value if isinstance(target, ast.Starred) else target, ast.Name)


def stored(variable: ast.Name) -> ast.Name:
    return ast.copy_location(ast.Name(variable.id, ast.Store()), variable)


def bound_by(scope: ast.AST) -> set[str]:
    """Return the variables of a lambda or a comprehension."""
    if isinstance(scope, ast.Lambda):
        return {x.arg for x in ast.walk(scope.args) if isinstance(x, ast.arg)}
    targets = [x.target for x in scope.generators]  # type: ignore[attr-defined]
    return {x.id for target in targets for x in ast.walk(target) if isinstance(x, ast.Name)}


def free_names(node: ast.AST, bound: Collection[str] = ()) -> list[str]:
    """List, once each, the names that a statement or expression takes from around it."""
    if isinstance(node, ast.Name):
        return [node.id] * (type(node.ctx) is ast.Load and node.id not in bound)
    found = (
        [node.target.id] if type(node) is ast.AugAssign and type(node.target) is ast.Name else []
    )
    if isinstance(node, SCOPES):
        outer = node.args if isinstance(node, ast.Lambda) else node.generators[0].iter
        found, bound = free_names(outer, bound), {*bound, *bound_by(node)}
    found += [x for child in ast.iter_child_nodes(node) for x in free_names(child, bound)]
    return list(dict.fromkeys(found))
