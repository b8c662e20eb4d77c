"""Variables, whose values live in sessions, and the operations that read and change them."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from treefold.graph._core.build import builds, group, make
from treefold.graph._core.convert import convert, operands
from treefold.graph._core.dims import merge, show
from treefold.graph._core.dtypes import ALL, NUMBERS, as_dtype
from treefold.graph._core.graph import GraphKeys, enclosing, get_collection, get_default_graph
from treefold.graph._core.shapes import TensorShape
from treefold.graph._core.tensor import RUN, Operand, Operation, Runs, Tensor
from treefold.graph._ops.declarations import named
from treefold.graph._runtime.code import Code
from treefold.graph._runtime.devices import torch_device
from treefold.graph._runtime.run import Run


def top_level() -> AbstractContextManager[None]:
    """Build outside all branches, loops and control dependencies."""
    return get_default_graph()._at(after=(), region=None)


class Variable(Operand):
    """A tensor that keeps its value from run to run. Each session has its own, at first none.

    Args:
        initial_value: A value of a fully known shape, or a function that gives one.
        trainable: Whether it joins `GraphKeys.TRAINABLE_VARIABLES`.
        collections: Those that it joins in place of `GraphKeys.GLOBAL_VARIABLES`.
        dtype: By default that of the value.

    Raises:
        ValueError: If the value's shape is not known, or it is a tensor of another dtype.

    Examples:
        >>> v = tf.Variable([1, 2])
        >>> sess.run(v.initializer)
        >>> v.eval().tolist()
        [1, 2]
    """

    _parameter: torch.Tensor | None = None
    _has_own_value = _changes_in_loop = False
    _former: tuple[str, Callable[..., Any] | None] | None = None
    """Its name in checkpoints of version 1, and a function to convert the value there."""
    _about: str | None = None
    """If it holds an optimizer's state or an average, the name of what that belongs to."""
    _borrowed = False
    """Whether the parameter is a torch module's, which all sessions share and none initialises."""

    @builds
    def __init__(
        self,
        initial_value: Any,
        trainable: bool = True,
        collections: Iterable[Any] | None = None,
        *,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.graph, self.trainable = get_default_graph(), trainable
        dtype = None if dtype is None else as_dtype(dtype)
        name = self.graph._unique(name or "Variable")
        with top_level(), self.graph._at(prefix=f"{name}/"):
            value = initial_value() if callable(initial_value) else initial_value
            self.initial_value = value = convert(value, dtype, "initial_value")
            if not value.shape.is_fully_defined() or dtype not in (None, value.dtype):
                wanted = f" and dtype {dtype.name}" if dtype else ""
                raise ValueError(f"variable {name!r} needs a known shape{wanted}, not {value!r}")
            self.dtype, self._dims = value.dtype, value._dims
            # This comes before the read, so one run can initialise variables from one another.
            self.initializer = Operation("Assign", None, Run.initialise, [RUN, self, value])
            self._first_read = make(
                "Variable", Run.read, [RUN, self], self.dtype, self._dims, f"{name}/"
            )
        self.op, self.name, self.device = self._first_read.op, f"{name}:0", self.initializer.device
        self._first_read._variable = self
        keys = [GraphKeys.GLOBAL_VARIABLES] if collections is None else list(collections)
        for key in dict.fromkeys(keys + [GraphKeys.TRAINABLE_VARIABLES] * bool(trainable)):
            self.graph.add_to_collection(key, self)

    @property
    def shape(self) -> TensorShape:
        """Its shape, which is fully known."""
        return TensorShape(self._dims)

    def get_shape(self) -> TensorShape:
        """The same as `shape`."""
        return self.shape

    def eval(self, session: Runs | None = None) -> Any:
        """Its value in `session`, or else in the default session."""
        return self._first_read.eval(session=session)

    @builds
    def read_value(self) -> Tensor:
        """The value at this point of the run, which is after the writes it is made to wait for."""
        return Read(self).outputs[0]

    @builds
    def initialized_value(self) -> Tensor:
        """The current value if there is one, else the initial value."""
        arguments = [RUN, self, self.initial_value]
        return make(
            "InitializedValue", _current_or, arguments, self.dtype, self._dims, differentiable=False
        )

    def assign(self, value: Any, name: str | None = None) -> Tensor:
        """`tf.assign` for this variable."""
        return assign(self, value, name)

    def assign_add(self, delta: Any, name: str | None = None) -> Tensor:
        """`tf.assign_add` for this variable."""
        return assign_add(self, delta, name)

    def assign_sub(self, delta: Any, name: str | None = None) -> Tensor:
        """`tf.assign_sub` for this variable."""
        return assign_sub(self, delta, name)

    def _storage(self) -> torch.Tensor:
        """The parameter, which has no value if it is new."""
        if self._parameter is None:
            with torch.inference_mode(False):
                shape, device = self.shape.as_list(), torch_device(self.device)
                empty = torch.empty(shape, dtype=self.dtype._torch, device=device)
                learns = bool(self.trainable and self.dtype.is_floating)
                self._parameter = torch.nn.Parameter(empty, learns)
        return self._parameter

    def _as_tensor(self) -> Tensor:
        if self.graph._place.after:
            return self.read_value()
        return self._read_in_loop() if self._in_loop() else self._first_read

    @builds
    def _read_in_loop(self) -> Tensor:
        return Read(self, self._first_read).outputs[0]

    def _in_loop(self) -> bool:
        return any(region.is_loop for region in enclosing(self.graph._place.region))

    def _note_write(self) -> None:
        self._changes_in_loop |= self._in_loop()

    def __repr__(self) -> str:
        return f"<tf.Variable {self.name!r} shape={show(self._dims)} dtype={self.dtype.name}>"


class Read(Operation):
    """A later read of a variable. Feeds and gradients treat it as the first."""

    def __init__(self, variable: Variable, *first: Tensor) -> None:
        """Given the first read, it is that one unless some loop changes the variable."""
        super().__init__("Read", None, None, first, [(variable.dtype, variable._dims)])
        self._variable = variable

    def _sources(self, output: Tensor) -> list[Tensor]:
        return [self._variable._first_read]

    def _emit(self, code: Code) -> None:
        first = self._variable._first_read
        if first in code.needed.fed or (self.inputs and not self._variable._changes_in_loop):
            value = code.held(first)
        elif first in code.needed.watched:
            value = code.call(Run.read_again, RUN, self._variable, first)
        else:
            value = code.call(Run.read, RUN, self._variable)
        code.assign(self.outputs, value, many=False)


def _current_or(run: Run, variable: Variable, initial: torch.Tensor) -> torch.Tensor:
    value = run.find(variable)
    return (initial if value is None else value).detach()


def _assign(run: Run, variable: Variable, value: torch.Tensor) -> torch.Tensor:
    merge(variable._dims, value.shape)
    return run.write(variable, value.clone())


def _add(run: Run, variable: Variable, value: torch.Tensor) -> torch.Tensor:
    merge(variable._dims, value.shape)
    return run.write(variable, run.read(variable) + value)


def _subtract(run: Run, variable: Variable, value: torch.Tensor) -> torch.Tensor:
    merge(variable._dims, value.shape)
    return run.write(variable, run.read(variable) - value)


def _change(
    kind: str, compute: Callable[..., Any], ref: Any, value: Any, name: str | None
) -> Tensor:
    if not isinstance(ref, Variable):
        raise TypeError(f"only a variable can be assigned to, not {ref!r:.80}")
    ref._note_write()
    _, value = operands([ref._first_read, value], ALL if compute is _assign else NUMBERS)
    return make(
        kind,
        compute,
        [RUN, ref, value],
        ref.dtype,
        lambda _, ref, dims: merge(ref._dims, dims),
        name,
        differentiable=False,
    )


@builds
def assign(ref: Variable, value: Any, name: str | None = None) -> Tensor:
    """When run, set a variable, which need not have a value yet.

    Args:
        ref: The variable.
        value: A tensor of its shape and dtype. Nothing broadcasts.

    Returns:
        A tensor with the new value.

    Examples:
        >>> v = tf.Variable([0, 0])
        >>> tf.assign(v, [1, 2]).eval().tolist(), v.eval().tolist()
        ([1, 2], [1, 2])
    """
    return _change("Assign", _assign, ref, value, name)


@builds
def assign_add(ref: Variable, value: Any, name: str | None = None) -> Tensor:
    """When run, add to a variable.

    Args:
        ref: The variable.
        value: A tensor of its shape and dtype. Nothing broadcasts.

    Returns:
        A tensor with the new value.

    Raises:
        tf.errors.FailedPreconditionError: In a run, if the variable has no value.

    Examples:
        >>> v = tf.Variable(10)
        >>> v.initializer.run()
        >>> tf.assign_add(v, 3).eval().tolist()
        13
    """
    return _change("AssignAdd", _add, ref, value, name)


@builds
def assign_sub(ref: Variable, value: Any, name: str | None = None) -> Tensor:
    """When run, subtract from a variable.

    Args:
        ref: The variable.
        value: A tensor of its shape and dtype. Nothing broadcasts.

    Returns:
        A tensor with the new value.

    Raises:
        tf.errors.FailedPreconditionError: In a run, if the variable has no value.

    Examples:
        >>> v = tf.Variable(10)
        >>> v.initializer.run()
        >>> tf.assign_sub(v, 3).eval().tolist()
        7
    """
    return _change("AssignSub", _subtract, ref, value, name)


class Listing(Protocol):
    def __call__(self, scope: str | None = None) -> list[Variable]: ...


def _listing(kind: str, which: str) -> Listing:
    def function(scope: str | None = None) -> list[Variable]:
        return get_collection(getattr(GraphKeys, kind.upper()), scope)

    doc = f"""The variables in `GraphKeys.{kind.upper()}`, which {which}.

    Args:
        scope: A regular expression that their names must start with.

    Returns:
        A new list.

    Examples:
        >>> _ = tf.Variable(1.0, False, [tf.GraphKeys.{kind.upper()}], name="a")
        >>> [x.name for x in tf.{kind}()]
        ['a:0']
    """
    return named(kind, function, doc)


global_variables = _listing("global_variables", "new ones join by default")
trainable_variables = _listing("trainable_variables", "optimizers change by default")
local_variables = _listing("local_variables", "a `Saver` leaves out by default")
moving_average_variables = _listing("moving_average_variables", "have a moving average")


def variables_initializer(var_list: Iterable[Variable], name: str = "init") -> Operation:
    """An operation that gives some variables their initial values.

    Args:
        var_list: The variables.

    Returns:
        The operation.

    Examples:
        >>> v = tf.Variable(3)
        >>> tf.variables_initializer([v]).run()
        >>> v.eval().tolist()
        3
    """
    return group([variable.initializer for variable in var_list], name=name)


def global_variables_initializer() -> Operation:
    """An operation that gives the global variables that exist now their initial values.

    Returns:
        The operation.

    Examples:
        >>> a, b = tf.Variable(1), tf.Variable(2)
        >>> tf.global_variables_initializer().run()
        >>> (a + b).eval().tolist()
        3
    """
    return variables_initializer(global_variables())


def local_variables_initializer() -> Operation:
    """An operation that gives the local variables that exist now their initial values.

    Returns:
        The operation.

    Examples:
        >>> v = tf.Variable(3, False, [tf.GraphKeys.LOCAL_VARIABLES])
        >>> tf.local_variables_initializer().run()
        >>> v.eval().tolist()
        3
    """
    return variables_initializer(local_variables())
