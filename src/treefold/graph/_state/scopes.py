"""Variables that are shared by name."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from itertools import chain, count
from typing import Any

from treefold.graph._core.build import graph_of, name_scope, untuned
from treefold.graph._core.dims import compatible, is_known, show
from treefold.graph._core.dtypes import as_dtype, float32
from treefold.graph._core.graph import GraphKeys, add_to_collection, get_default_graph
from treefold.graph._core.shapes import TensorShape, as_dims
from treefold.graph._state.initializers import glorot_uniform_initializer, zeros_initializer
from treefold.graph._state.variables import Variable, top_level


class _Reuse(Enum):
    AUTO_REUSE = "find a variable or else create it"


AUTO_REUSE = _Reuse.AUTO_REUSE


@dataclass(eq=False)
class VariableScope:
    """A prefix for `get_variable`, with its settings."""

    name: str = ""
    reuse: bool | _Reuse = False
    initializer: Any = None
    regularizer: Any = None

    def reuse_variables(self) -> None:
        """From now on, make `get_variable` find variables instead of creating them."""
        self.reuse = True

    def _inner(self, name: str) -> str:
        return f"{self.name}/{name}" if self.name else name


@dataclass
class _Registry:
    """What a graph knows of its variable scopes."""

    root: VariableScope = field(default_factory=VariableScope)
    variables: dict[str, Variable] = field(default_factory=dict)
    opened: set[str] = field(default_factory=set)


class FormerScopes(dict[str, str]):
    """Maps Fold's scopes, and those numbered after them, to their names in versions 1 and 2."""

    def add(self, scope: str, asked_for: str, taken: set[str]) -> None:
        """Note a new scope. It had the first free one of `name`, `name_1`, `name_2` and so on."""
        opened = (x for x in _registry().opened if x.startswith(asked_for))
        used = taken | {self.name_for(f"{x}/")[:-1] for x in opened}
        self[scope] = next(x for x in _numbered(self.name_for(asked_for)) if x not in used)
        taken.add(self[scope])

    def name_for(self, name: str) -> str:
        """Give the former name of a variable or scope, which may lie within one of these."""
        outer = max((x for x in self if name.startswith(f"{x}/")), key=len, default="")
        return self.get(outer, "") + name.removeprefix(outer)


def _numbered(name: str) -> Iterator[str]:
    return chain([name], (f"{name}_{n}" for n in count(1)))


def _registry() -> _Registry:
    return get_default_graph()._extra(_Registry)


def get_variable_scope() -> VariableScope:
    """The current variable scope.

    Returns:
        A scope with a `name`, `reuse`, `initializer`, `regularizer` and `reuse_variables()`.

    Examples:
        >>> with tf.variable_scope("a"), tf.variable_scope("b"):
        ...     tf.get_variable_scope().name
        'a/b'
    """
    scope: VariableScope = get_default_graph()._place.variable_scope or _registry().root
    return scope


@untuned
@contextmanager
def variable_scope(
    name_or_scope: str | VariableScope | None,
    default_name: str | None = None,
    values: Iterable[Any] | None = None,
    initializer: Any = None,
    regularizer: Any = None,
    *,
    reuse: bool | _Reuse | None = None,
) -> Iterator[VariableScope]:
    """Add to the prefix of `get_variable`, or go back to a scope object's.

    It opens a name scope too. Inner scopes inherit `initializer`, `regularizer` and `reuse`.

    Args:
        name_or_scope: A name to add, a scope to go back to, or None to use `default_name`.
        default_name: Gets the suffix `_1`, `_2`, ... if it has been opened here already.
        values: Tensors whose graph becomes the default inside.
        initializer: The default for `get_variable`.
        regularizer: The default for `get_variable`.
        reuse: True to find variables instead of creating them, or `tf.AUTO_REUSE` for either.

    Yields:
        The scope.

    Raises:
        TypeError: If there is no name, scope or `default_name`.

    Examples:
        >>> with tf.variable_scope("layer", reuse=tf.AUTO_REUSE):
        ...     first, second = tf.get_variable("w", [2]), tf.get_variable("w")
        >>> first.name, first is second
        ('layer/w:0', True)
    """
    with graph_of(list(values or ())).as_default() as graph:
        outer, opened = get_variable_scope(), _registry().opened
        if isinstance(name_or_scope, VariableScope):
            outer, name = name_or_scope, name_or_scope.name
            label = name.split("/")[-1]
        elif isinstance(name_or_scope, str):
            name, label = outer._inner(name_or_scope), name_or_scope
        elif name_or_scope is None and default_name is not None:
            asked_for, former = outer._inner(default_name), graph._extra(FormerScopes)
            name, label = next(x for x in _numbered(asked_for) if x not in opened), default_name
            if name not in former and any(x.startswith(asked_for) for x in former):
                former.add(name, asked_for, set())
        else:
            raise TypeError("variable_scope needs a name, a scope or a default_name")
        initializer = outer.initializer if initializer is None else initializer
        scope = VariableScope(
            name, reuse or outer.reuse, initializer, regularizer or outer.regularizer
        )
        opened.add(name)
        kept = set(opened) if outer is name_or_scope else None
        try:
            with name_scope(label) if label else nullcontext(), graph._at(variable_scope=scope):
                yield scope
        finally:  # forget the inner scopes, so that coming back gives the same names
            opened &= kept or {x for x in opened if not x.startswith(f"{name}/")}


@untuned
def get_variable(
    name: str,
    shape: Any = None,
    dtype: Any = None,
    initializer: Any = None,
    regularizer: Any = None,
    trainable: bool = True,
    collections: Iterable[Any] | None = None,
) -> Variable:
    """Create the variable of this name in the current variable scope, or under `reuse` find it.

    Args:
        name: Its name within the scope.
        shape: A fully known shape. Leave it out if `initializer` is a value.
        dtype: By default `float32`, or that of the value.
        initializer: An initializer or a value. By default the scope's, or else Glorot uniform for
            floats and zeros for the rest.
        regularizer: What it gives for a new variable joins `GraphKeys.REGULARIZATION_LOSSES`.
        trainable: Whether it joins `GraphKeys.TRAINABLE_VARIABLES`.
        collections: Those that it joins in place of `GraphKeys.GLOBAL_VARIABLES`.

    Returns:
        The variable.

    Raises:
        ValueError: If it exists without `reuse`, is missing under `reuse=True`, or is found with
            another shape or dtype.

    Examples:
        >>> w = tf.get_variable("w", initializer=[1.0, 2.0])
        >>> w.initializer.run()
        >>> w.name, w.eval().tolist()
        ('w:0', [1.0, 2.0])
    """
    scope, variables = get_variable_scope(), _registry().variables
    name, dims = scope._inner(name), as_dims(shape)
    dtype = None if dtype is None else as_dtype(dtype)
    initializer = scope.initializer if initializer is None else initializer
    is_value = initializer is not None and not callable(initializer)
    if is_value and shape is not None:
        raise ValueError(f"variable {name!r} takes its shape from its value, so leave out shape")
    if (found := variables.get(name)) is not None:
        if not scope.reuse:
            raise ValueError(
                f"variable {name!r} exists already, from {found.op._origin}. "
                "To share it, use a variable_scope with reuse=True or tf.AUTO_REUSE."
            )
        if not compatible(dims, found._dims) or dtype not in (None, found.dtype):
            raise ValueError(f"{found!r} cannot be reused with shape {show(dims)}, dtype {dtype}")
        return found
    if scope.reuse and scope.reuse is not AUTO_REUSE:
        raise ValueError(f"there is no variable {name!r} to reuse; tf.AUTO_REUSE would create it")
    if not is_value:
        if not is_known(dims):
            raise ValueError(f"variable {name!r} needs a known shape, not {show(dims)}")
        dtype = dtype or float32
        if initializer is None:
            initializer = glorot_uniform_initializer if dtype.is_floating else zeros_initializer
        fill = initializer() if isinstance(initializer, type) else initializer
        initializer = partial(fill, TensorShape(dims).as_list(), dtype=dtype, partition_info=None)
    with name_scope(None):
        variables[name] = Variable(initializer, trainable, collections, name=name, dtype=dtype)
    if regularizer := regularizer or scope.regularizer:
        with top_level():
            if (loss := regularizer(variables[name])) is not None:
                add_to_collection(GraphKeys.REGULARIZATION_LOSSES, loss)
    return variables[name]
