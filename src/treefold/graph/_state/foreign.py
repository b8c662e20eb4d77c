"""What blocks and Loom need of a graph: functions of torch tensors, and weights of their own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch

from treefold.graph._core.build import name_scope
from treefold.graph._core.convert import convert
from treefold.graph._core.dims import Dims
from treefold.graph._core.dtypes import OPAQUE, DType, as_dtype
from treefold.graph._core.graph import Region, get_default_graph
from treefold.graph._core.nest import map_nest
from treefold.graph._core.tensor import RUN, Operation, Tensor
from treefold.graph._ops.sources import placeholder, zeros
from treefold.graph._runtime.needed import Needed
from treefold.graph._runtime.plan import Plan
from treefold.graph._runtime.run import Run, Store, owners
from treefold.graph._state.session import Session, fed_value
from treefold.graph._state.variables import Variable, global_variables, top_level
from treefold.graph.errors import OpError

Values = Mapping[Tensor, torch.Tensor]


class Traced:
    """A function that was called once on graph tensors, and can now be called on torch's."""

    def __init__(
        self, function: Callable[[list[Tensor]], Any], arguments: Iterable[tuple[DType, Dims]]
    ) -> None:
        graph = get_default_graph()
        variables = len(global_variables())
        with graph._at(region=(region := Region(None)), after=()):
            inputs = [placeholder(dtype, dims, "argument") for dtype, dims in arguments]
            results: list[Tensor] = []
            self.result = map_nest(lambda x: _noted(convert(x), results), function(inputs))
        self.made_variables = len(global_variables()) > variables
        self.outside = _outside(results)
        """The tensors that it uses and did not build, such as variables and placeholders."""
        self._plan = Plan(results, [*inputs, *self.outside], region)

    def __call__(self, run: Run, values: Values, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """The leaves of its result, given values for `outside`."""
        outside = [values[x].item() if x._is_number else values[x] for x in self.outside]
        return self._plan(run, *tensors, *outside)


def _noted(x: Tensor, found: list[Tensor]) -> Tensor:
    found.append(x)
    return x


def _outside(results: Sequence[Tensor]) -> list[Tensor]:
    seen: set[Tensor | Operation] = set()
    stack: list[Tensor | Operation] = list(results)
    while stack:
        if (x := stack.pop()) in seen:
            continue
        seen.add(x)
        if isinstance(x, Operation):
            stack += [*x._needs(None), *x._after] if x._region else []
        elif x.op._region:
            stack += [x.op, *x.op._needs(x), *x.op._sources(x)]
    found = (x for x in seen if isinstance(x, Tensor) and not x.op._region)
    return sorted(found, key=attrgetter("op._order", "_index"))


def opaque_placeholder(name: str) -> Tensor:
    """One that is fed any Python object."""
    with top_level():
        return placeholder(OPAQUE, None, name)


class Foreign(Operation):
    """An operation that computes with torch in any way. Its exceptions keep their class."""

    _keeps_errors = _places_itself = True

    def __init__(
        self,
        name: str,
        compute: Callable[..., Sequence[torch.Tensor]],
        given: Tensor,
        outside: Sequence[Tensor],
        results: Iterable[tuple[DType, Dims]],
        differentiable: bool = True,
    ) -> None:
        """`compute` takes the run, the value of `given`, and the values of `outside` by tensor."""

        def call(run: Run, data: Any, *values: torch.Tensor) -> Sequence[torch.Tensor]:
            with torch.set_grad_enabled(differentiable and torch.is_grad_enabled()):
                return compute(run, data, dict(zip(outside, values, strict=True)))

        arguments = [RUN, given, *outside]
        super().__init__(
            name, None, call, arguments, results, differentiable=differentiable, many=True
        )


class OwnStore(Store):
    """Stands in for a session, with each variable's own parameter."""

    def get(self, variable: Any) -> torch.Tensor:
        return parameter_of(variable)

    def adopt(self, variable: Any) -> None:
        self.values[variable] = parameter_of(variable)


def parameter_of(variable: Variable) -> torch.Tensor:
    """A variable's parameter, which at first has its initial value."""
    if variable._parameter is None:
        with torch.inference_mode(False), torch.no_grad():
            parameter = variable._storage()
            parameter.fill_(torch.nan if variable.dtype.is_floating else 0)
            with suppress(OpError):  # it is to be fed when a session initialises it
                parameter.copy_(Plan([variable.initial_value], [])(Run(OwnStore()))[0])
                variable._has_own_value = True
    return variable._storage()


def variables_behind(tensors: Sequence[Tensor]) -> list[Variable]:
    """Those that the tensors are computed from, in order of creation."""
    reached = Needed(tensors, []).tensors
    reads = {x for y in reached for x in (y, *y.op._sources(y)) if x._variable is not None}
    return [x._variable for x in sorted(reads, key=attrgetter("op._order"))]


def evaluate_alone(run: Run, tensors: Sequence[Tensor], feed_dict: Mapping[Any, Any]) -> list[Any]:
    """Values of tensors without a session."""
    feeds = {convert(key): value for key, value in feed_dict.items()}
    return Plan(tensors, list(feeds))(run, *(fed_value(*pair) for pair in feeds.items()))


def initialise_missing(session: Session, feed_dict: Any) -> None:
    """Give a session the variables it lacks. What a torch optimiser has trained is taken over."""
    store, missing = session._start()._store, []
    for variable in session.graph.get_collection("variables"):
        if store.get(variable) is None:
            if variable._has_own_value and variable not in owners:
                store.adopt(variable)
            else:
                missing.append(variable.initializer)
    session.run(missing, feed_dict)


class _Borrowed(dict[int, Variable]):
    """A graph's variables for the weights of torch modules, by id."""


def borrow(weight: torch.Tensor, name: str = "Parameter") -> Variable:
    """The variable for a module's parameter or buffer. It has one copy, and no initialiser."""
    borrowed = get_default_graph()._extra(_Borrowed)
    if id(weight) not in borrowed or borrowed[id(weight)]._parameter is not weight:
        with name_scope(None):
            blank = lambda: zeros(weight.shape, as_dtype(weight.dtype))  # noqa: E731
            variable = borrowed[id(weight)] = Variable(blank, weight.requires_grad, name=name)
        variable._parameter, variable._borrowed = weight, True
    return borrowed[id(weight)]
