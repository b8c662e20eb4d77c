"""Operations, and the tensors that stand for their results."""

import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias

import torch
from numpy.typing import ArrayLike

from treefold.graph._core.dims import Dims, merge, show
from treefold.graph._core.dtypes import INDICES, DType, boolean
from treefold.graph._core.graph import Graph, defaults, enclosing, get_default_graph
from treefold.graph._core.shapes import TensorShape, as_dims

OPERATORS: dict[str, Callable[..., Any]] = {}
"""Filled in by the modules that define them, which build on this one."""
_PACKAGE = str(Path(__file__).parents[2])


class Runs(Protocol):
    """A session."""

    def run(self, fetches: Any, feed_dict: Any = None) -> Any: ...


def _operator(name: str) -> Callable[..., "Tensor"]:
    return lambda *operands: OPERATORS[name](*operands)


def _both_ways(name: str) -> tuple[Callable[..., "Tensor"], Callable[..., "Tensor"]]:
    return _operator(name), lambda y, x: OPERATORS[name](x, y)


class Operand:
    """Whatever serves as a tensor. `==` is identity, so that these can be keys of a feed."""

    graph: Graph
    dtype: DType
    __array_ufunc__ = None  # so that an array on the left leaves the operator to this side

    def _as_tensor(self) -> "Tensor":
        raise NotImplementedError

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floordiv")
    __mod__, __rmod__ = _both_ways("mod")
    __pow__, __rpow__ = _both_ways("pow")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("logical_and")
    __or__, __ror__ = _both_ways("logical_or")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("logical_not")
    __getitem__ = _operator("getitem")

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return OPERATORS["torch"](function, args, kwargs or {})

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"{self!r} has no value until Session.run. "
            "To branch on it, use tf.cond; for its rows, tf.unstack or tf.map_fn."
        )

    __bool__ = __len__ = __iter__ = __array__ = _refuse


TensorLike: TypeAlias = "Operand | ArrayLike | Sequence[TensorLike]"
"""What an operation takes for a tensor."""


class Tensor(Operand):
    """One result of an operation. It has a dtype and a static shape, and a value during a run.

    Python's operators and indexing build operations, but `==` is identity. Asking for its
    truth, length or items raises `TypeError`.

    Examples:
        >>> x = tf.constant([[1, 2], [3, 4]])
        >>> x.dtype, x.shape.as_list(), (x[0] + 10).eval().tolist()
        (tf.int32, [2, 2], [11, 12])
    """

    def __init__(self, op: "Operation", index: int, dtype: DType, dims: Dims) -> None:
        self.op, self.graph, self.dtype, self._index, self._dims = op, op.graph, dtype, index, dims
        # Counters and conditions are several times faster as Python's numbers than as torch's.
        self._is_number = dims == () and dtype in (*INDICES, boolean)
        self._constant: torch.Tensor | None = None
        self._hint: Any = None
        """What is known at build of an integer, or of a list of them."""
        self._asserted = False
        self._feedable = True
        self._variable: Any = None
        """The variable that this is the first read of."""

    @property
    def name(self) -> str:
        """Its operation's name and its place among the outputs, such as "x:0"."""
        return f"{self.op.name}:{self._index}"

    @property
    def device(self) -> str:
        """Its operation's device, or "" if none was named."""
        return self.op.device

    @property
    def shape(self) -> TensorShape:
        """What is known of the shape at build."""
        return TensorShape(self._dims)

    def get_shape(self) -> TensorShape:
        """The same as `shape`."""
        return self.shape

    def set_shape(self, shape: Any) -> None:
        """Add to what is known of the shape. The run checks it."""
        merged = merge(self._dims, as_dims(shape))
        self._asserted |= merged != self._dims
        self._dims = merged

    def eval(self, feed_dict: Any = None, session: Runs | None = None) -> Any:
        """Run what this tensor needs.

        Args:
            feed_dict: As in `Session.run`.
            session: By default, the default session.

        Returns:
            Its value as a NumPy array or scalar.

        Raises:
            ValueError: If there is no session.
        """
        return _session_or_default(session).run(self, feed_dict)

    def _as_tensor(self) -> "Tensor":
        return self

    def __repr__(self) -> str:
        return f"<tf.Tensor {self.name!r} shape={show(self._dims)} dtype={self.dtype.name}>"


class Plain(NamedTuple):
    """Marks an argument that the computation takes as Python numbers, such as a shape."""

    tensor: Tensor


class RUN:
    """Stands among arguments for the `Run`, which holds variables and generators."""


class Operation:
    """A node of a graph, with a `name`, a `type`, and tensors as `inputs` and `outputs`.

    Functions such as `tf.add` make these; scripts do not call the constructor.

    Examples:
        >>> op = tf.constant(1, name="one").op
        >>> op.name, op.type, [x.name for x in op.outputs]
        ('one', 'Const', ['one:0'])
    """

    _keeps_errors = False
    """Whether exceptions keep their class instead of becoming an `InvalidArgumentError`."""
    _places_itself = False
    """Whether it takes its inputs on any devices."""
    _for_gradient: Sequence[Tensor] = ()
    """What it needs only if a gradient passes through it."""

    def __init__(
        self,
        kind: str,
        name: str | None,
        compute: Callable[..., Any] | None = None,
        arguments: Sequence[Any] = (),
        results: Iterable[tuple[DType, Dims]] = (),
        *,
        differentiable: bool = True,
        many: bool = False,
    ) -> None:
        # An argument is a `Tensor`, a `Plain` one, `RUN`, or anything else, which is passed as it
        # is to `compute`, a function of torch tensors. With `many`, that returns a sequence.
        self.graph = get_default_graph()
        _, self.device, self._after, self._region, *_ = self.graph._place
        tensors = [x.tensor if isinstance(x, Plain) else x for x in arguments]
        self.inputs = [x for x in tensors if isinstance(x, Tensor)]
        require_visible(*self.inputs, *self._after)
        self.name, self._kind = self.graph._unique(name or kind), kind
        self._compute, self._arguments = compute, arguments
        self._differentiable, self._many = differentiable, many
        self.outputs = [Tensor(self, i, *result) for i, result in enumerate(results)]
        self._origin = users_line()
        self._order = self.graph._add(self)

    @property
    def type(self) -> str:
        """The kind of operation, such as "Const"."""
        return self._kind

    def run(self, feed_dict: Any = None, session: Runs | None = None) -> None:
        """Run it with these feeds, in `session` or else the default session."""
        _session_or_default(session).run(self, feed_dict)

    def _needs(self, output: Tensor | None) -> Iterable["Tensor | Operation"]:
        """What must run for one output. Those for None are needed by all."""
        return () if output is not None else self.inputs

    def _sources(self, output: Tensor) -> Iterable[Tensor]:
        """Where an output's gradient goes."""
        return [x for x in self._arguments if isinstance(x, Tensor) and self._differentiable]

    def _emit(self, code: Any) -> None:
        """Write its lines into a `Code`."""
        if self._compute:
            code.assign(self.outputs, code.call(self._compute, *self._arguments), self._many)

    def __repr__(self) -> str:
        return f"<tf.Operation {self.name!r} type={self._kind}>"


def operation_of(x: Tensor | Operation) -> Operation:
    return x.op if isinstance(x, Tensor) else x


def require_visible(*items: Tensor | Operation) -> None:
    """Raise unless an operation that is built now may use these."""
    graph = get_default_graph()
    for x in items:
        if x.graph is not graph:
            raise ValueError(f"{x!r} belongs to another graph")
        region = operation_of(x)._region
        if region and region not in enclosing(graph._place.region):
            raise ValueError(
                f"{x!r} was built inside a branch or loop, at {operation_of(x)._origin}, and "
                "cannot be used outside it. Return it from there."
            )


def users_line() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _session_or_default(session: Runs | None) -> Runs:
    if session or defaults.sessions:
        return session or defaults.sessions[-1]
    raise ValueError("there is no default session; pass session=, or use `with tf.Session():`")
