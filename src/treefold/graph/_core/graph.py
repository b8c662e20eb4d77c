"""A graph's operations, names and collections, and the place where the next operation is built."""

import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from treefold.graph._core.tensor import Operation, Tensor

Item = TypeVar("Item")
_KINDS = {"mul": "multiply", "sub": "subtract", "neg": "negative", "realdiv": "real_divide"}
_KINDS |= {"addv2": "add"} | {x: f"reduce_{x}" for x in ("sum", "mean", "prod", "max", "min")}


class GraphKeys:
    """The names of the standard collections.

    Examples:
        >>> v = tf.Variable(1.0)
        >>> tf.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES) == [v]
        True
    """

    GLOBAL_VARIABLES = "variables"
    TRAINABLE_VARIABLES = "trainable_variables"
    LOCAL_VARIABLES = "local_variables"
    GLOBAL_STEP = "global_step"
    LOSSES = "losses"
    MOVING_AVERAGE_VARIABLES = "moving_average_variables"
    REGULARIZATION_LOSSES = "regularization_losses"
    SUMMARIES = "summaries"
    UPDATE_OPS = "update_ops"
    VARIABLES = GLOBAL_VARIABLES


@dataclass(eq=False)
class Region:
    """A branch, a loop or a traced function. Its operations run only when it does."""

    outer: "Region | None"
    is_loop: bool = False
    variables: list["Tensor"] = field(default_factory=list)


def enclosing(region: Region | None) -> Iterator[Region]:
    """This region and those around it."""
    while region:
        yield region
        region = region.outer


class Place(NamedTuple):
    """What the `with` blocks around it give to a new operation."""

    prefix: str = ""
    device: str = ""
    after: tuple["Operation | Tensor", ...] = ()
    region: Region | None = None
    variable_scope: Any = None
    overrides: Mapping[str, str] = {}


class Graph:
    """Operations in the order they were built, which is also the order they run in.

    Examples:
        >>> with tf.Graph().as_default() as graph:
        ...     x = tf.constant(1, name="x")
        >>> graph.get_tensor_by_name("x:0") is x
        True
    """

    def __init__(self) -> None:
        self._operations: dict[str, Operation] = {}
        self._names: Counter[str] = Counter()
        self._collections: dict[Any, list[Any]] = {}
        self._places: dict[int, Place] = {}  # by thread
        self._finalized = False
        self._seed: int | None = None
        self._extras: dict[type, Any] = {}

    def as_default(self) -> AbstractContextManager["Graph"]:
        """A block in which this thread builds its operations in this graph."""
        return pushed(defaults.graphs, self)

    def finalize(self) -> None:
        """Refuse any further operation."""
        self._finalized = True

    def gradient_override_map(self, op_type_map: Mapping[str, str]) -> AbstractContextManager[None]:
        """Inside it, operations of these types, such as "Identity", get registered gradients."""
        given = {_KINDS.get(x.lower(), x.lower()): name for x, name in op_type_map.items()}
        return self._at(overrides={**self._place.overrides, **given})

    def device(self, device_name_or_function: str | None) -> AbstractContextManager[None]:
        """`tf.device` for this graph."""
        with self.as_default():
            return device(device_name_or_function)

    def get_operations(self) -> list["Operation"]:
        """A list of the operations, in the order they were built."""
        return list(self._operations.values())

    def get_operation_by_name(self, name: str) -> "Operation":
        """The operation with a name such as "x". If there is none, it raises `KeyError`."""
        if ":" in name:
            raise ValueError(f"{name!r} names a tensor; leave out the colon for its operation")
        if name not in self._operations:
            raise KeyError(f"the graph has no operation {name!r}")
        return self._operations[name]

    def get_tensor_by_name(self, name: str) -> "Tensor":
        """The tensor with a name such as "x:0". If there is none, it raises `KeyError`."""
        if ":" not in name:
            raise ValueError(f"{name!r} names an operation; its first tensor is '{name}:0'")
        for tensor in self.get_operation_by_name(name.partition(":")[0]).outputs:
            if tensor.name == name:
                return tensor
        raise KeyError(f"the graph has no tensor {name!r}")

    def add_to_collection(self, name: Any, value: Any) -> None:
        """`tf.add_to_collection` for this graph."""
        self._require_open()
        self._collections.setdefault(name, []).append(value)

    def get_collection(self, name: Any, scope: str | None = None) -> list[Any]:
        """`tf.get_collection` for this graph."""
        items = self._collections.get(name, [])
        if scope is None:
            return list(items)
        return [x for x in items if hasattr(x, "name") and re.match(scope, x.name)]

    def _extra(self, kind: type[Item]) -> Item:
        """The graph's one instance of a class in which a later module keeps its records."""
        if kind not in self._extras:
            self._extras[kind] = kind()
        extra: Item = self._extras[kind]
        return extra

    @property
    def _place(self) -> Place:
        return self._places.get(threading.get_ident(), _TOP)

    @contextmanager
    def _at(self, **changes: Any) -> Iterator[None]:
        thread, before = threading.get_ident(), self._place
        self._places[thread] = before._replace(**changes)
        try:
            yield
        finally:
            self._places[thread] = before

    def _unique(self, name: str) -> str:
        """Take a name under the current prefix. One that ends in a slash is meant exactly."""
        if not isinstance(name, str):
            raise TypeError(f"a name must be a string, not {name!r:.60}")
        if not re.fullmatch(r"[\w.\-/>]+", name):
            raise ValueError(f"{name!r} is no valid name: use letters, digits and _ . - /")
        if name.endswith("/"):
            return name[:-1]
        unique = name = self._place.prefix + name
        while unique in self._names:
            unique = f"{name}_{self._names[name]}"
            self._names[name] += 1
        self._names[unique] = 1
        return unique

    def _add(self, operation: "Operation") -> int:
        self._require_open()
        if self._operations.setdefault(operation.name, operation) is not operation:
            raise ValueError(f"the graph has an operation {operation.name!r} already")
        return len(self._operations)

    def _require_open(self) -> None:
        if self._finalized:
            raise RuntimeError("the graph is finalized, so nothing can be added to it")


class _Defaults(threading.local):
    def __init__(self) -> None:
        self.graphs: list[Graph] = []
        self.sessions: list[Any] = []
        self.out_of_bounds = False


_TOP, defaults, _global_graph = Place(), _Defaults(), Graph()


@contextmanager
def pushed(stack: list[Item], item: Item) -> Iterator[Item]:
    stack.append(item)
    try:
        yield item
    finally:  # interactive sessions may close in any order
        del stack[max(i for i, x in enumerate(stack) if x is item)]


class TouchedGraph(BaseException):
    """Stops code that turns out to build on a graph. No `except Exception` of its own sees it."""


@contextmanager
def out_of_bounds() -> Iterator[None]:
    before, defaults.out_of_bounds = defaults.out_of_bounds, True
    try:
        yield
    finally:
        defaults.out_of_bounds = before


def get_default_graph() -> Graph:
    """The graph that new operations join.

    Returns:
        That of this thread's innermost graph or session block, or else the global one.

    Examples:
        >>> tf.constant(1).graph is tf.get_default_graph()
        True
    """
    if defaults.out_of_bounds:
        raise TouchedGraph
    return defaults.graphs[-1] if defaults.graphs else _global_graph


def reset_default_graph() -> None:
    """Replace the graph that is the default outside all `as_default` blocks.

    Raises:
        AssertionError: Inside a graph's or session's block, as in this example.

    Examples:
        >>> tf.reset_default_graph()
        Traceback (most recent call last):
        AssertionError: the default graph cannot be reset inside a graph's or session's block
    """
    global _global_graph
    if defaults.graphs:
        raise AssertionError(
            "the default graph cannot be reset inside a graph's or session's block"
        )
    _global_graph = Graph()


def get_default_session() -> Any:
    """The session that `eval` and `Operation.run` use.

    Returns:
        The `Session` of this thread's innermost block, or an `InteractiveSession`, or None.

    Examples:
        >>> tf.get_default_session() is sess
        True
    """
    return defaults.sessions[-1] if defaults.sessions else None


def add_to_collection(name: Any, value: Any) -> None:
    """Append a value to a collection of the default graph.

    Args:
        name: The collection's key, such as one of `GraphKeys`.
        value: Any object.

    Raises:
        RuntimeError: If the graph is finalized.

    Examples:
        >>> tf.add_to_collection("sizes", 3)
        >>> tf.get_collection("sizes")
        [3]
    """
    get_default_graph().add_to_collection(name, value)


def get_collection(key: Any, scope: str | None = None) -> list[Any]:
    """A copy of a collection of the default graph.

    Args:
        key: The collection's key, such as one of `GraphKeys`.
        scope: A regular expression that the items' names must start with.

    Returns:
        A list in the order of adding, which is empty for an unknown key.

    Examples:
        >>> a, b = tf.Variable(1, name="a"), tf.Variable(2, name="b")
        >>> [x.name for x in tf.get_collection(tf.GraphKeys.GLOBAL_VARIABLES, "b")]
        ['b:0']
    """
    return get_default_graph().get_collection(key, scope)


def device(device_name_or_function: str | None) -> AbstractContextManager[None]:
    """Run the operations built inside on a device, if the machine has it.

    Args:
        device_name_or_function: A name such as "/gpu:0", or None to run where the inputs are.

    Returns:
        A context manager.

    Raises:
        TypeError: If it is given a function.

    Examples:
        >>> with tf.device("/cpu:0"):
        ...     tf.constant(1).device
        '/device:CPU:0'
    """
    if not isinstance(device_name_or_function, str | None):
        raise TypeError("tf.device takes only a string, such as '/cpu:0'")
    pattern = r"(?i)(?:^|/)(?:device:)?(cpu|gpu)"
    name = re.sub(
        pattern, lambda found: f"/device:{found[1].upper()}", device_name_or_function or ""
    )
    return get_default_graph()._at(device=name)


def replica_device_setter(ps_tasks: int = 0, **cluster: object) -> None:
    """Choose no device, as TensorFlow does when there are no parameter servers.

    Args:
        ps_tasks: The number of parameter servers, which must be 0.
        **cluster: TensorFlow's other arguments. `cluster` must be None, and the rest are ignored.

    Raises:
        ValueError: If there are parameter servers or a cluster.

    Examples:
        >>> with tf.device(tf.train.replica_device_setter(0)):
        ...     tf.constant(1).device
        ''
    """
    if ps_tasks or cluster.get("cluster") is not None:
        raise ValueError("sessions run in this process, so there can be no ps_tasks or cluster")
