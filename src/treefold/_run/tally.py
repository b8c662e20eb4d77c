"""Count what recording and running examples has taken, and what a loop would have."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from treefold._ir.signature import Kind, Signature

_WITH_GRADIENT = 3  # a step's operator with its node and its backward, over one without
_STEPS_PER_WALK = 2
_PYTHON_CALL = 0.8  # of the user's or a library's, which a trace spares


class _InLoop(NamedTuple):
    """What one call costs in a loop, in the unit of `_model/experience.py`."""

    operator: float
    weight: float
    """For each use of a weight. With gradients, one is made and added to the total."""
    element: float
    """For each element of that weight."""


_INFERRING, _TRAINING = _InLoop(0.53, 0.7, 1 / 38_000), _InLoop(1.64, 4, 1 / 5900)


def _in_step(grad: bool) -> int:
    return _WITH_GRADIENT if grad else 1


@dataclass(slots=True)
class Tally:
    """What a batch or a stream has taken so far."""

    calls: int = 0
    """Calls that were recorded and run."""
    split_calls: int = 0
    """Calls of traced functions that took no shortcut."""
    split_torch_calls: int = 0
    """The same for torch's functions."""
    seen_calls: int = 0
    """Torch calls that went through the function mode, whether or not they were recorded."""
    probes: int = 0
    examples: int = 0
    inlined: int = 0
    """Calls of `td.traced` functions that ran as Python."""
    recorders: int = 0
    pauses: int = 0
    looks: int = 0
    """Places of shared state that were compared at those."""
    compared: int = 0
    """The `Place.cost` of the large state that was compared, to see that traces still hold."""
    flattened: int = 0
    """The objects and leaves that arguments were taken apart into."""
    plans: int = 0
    steps: int = 0
    followed: int = 0
    """Those among them for which backward follows which calls are live."""
    regions: int = 0
    """The steps that ran in lockstep, which are not among those."""
    statements: int = 0
    """The statements that ran on stand-ins in lockstep, counted for each example."""
    tests: int = 0
    """Those among them that test or read a value."""
    accumulated: float = 0
    """What those have spent on adding up weights' gradients, which a tape makes once for all."""
    operators: int = 0
    """The operators that the steps ran."""
    varying_operators: int = 0
    """Those among them that ran on calls of different sizes."""
    varying_calls: int = 0
    """The calls in such steps."""
    uncached: int = 0
    """The numbers that steps made in large tensors, which a loop would have kept in the cache."""
    packed: int = 0
    """The tensors that were packed or handed out, in a batch without a tape."""
    reads: int = 0
    """How often an example's values were read as real tensors."""
    differentiated: float = 0
    """For each backward pass that examples made, `in_loop` as it then stood."""
    in_loop: float = 0
    """What a loop would have spent on the recorded calls, apart from their arithmetic."""
    operators_in_loop: int = 0
    """The operators that a loop would have run for those calls."""
    is_for_batch: bool = False
    """Whether the model has code that is written for a batch, which a loop can only call slowly."""

    def clear(self) -> None:
        for field in fields(self):
            setattr(self, field.name, field.default)

    def add_region(self, weight_sizes: Sequence[int], grad: bool) -> None:
        self.regions += 1
        self.accumulated += grad * sum(weight_sizes) * _TRAINING.element

    def add_walk(self, steps: int, calls: Iterable[tuple[Signature, int]]) -> None:
        """Count compiled steps, which cost as a few do, given the calls of each signature."""
        self.steps -= max(steps - _STEPS_PER_WALK, 0)
        for signature, rows in calls:
            if rows:
                self.add_step(signature, rows)

    def add_step(self, signature: Signature, rows: int) -> None:
        trace, kind, grad = signature.trace, signature.kind, signature.mode.grad
        if trace and not kind.is_torch_call:
            return self.add_trace(kind, trace, rows, signature.is_across)
        self._add(
            grad, rows, 1, signature.is_across, trace.operators if trace else 1, kind.weight_sizes
        )
        return self.add_operators(rows * signature.singly, grad)

    def add_operators(self, count: int, grad: bool) -> None:
        self.operators += _in_step(grad) * count

    def add_trace(self, kind: Kind, trace: Any, rows: int, is_across: bool) -> None:
        """Count a step of a function that is traced whole."""
        weights = [*kind.weight_sizes, *trace.weight_sizes]
        self._add(kind.mode.grad, rows, len(trace.nodes), is_across, trace.operators, weights)
        self.in_loop += rows * _PYTHON_CALL * trace.python_calls

    def _add(
        self, grad: bool, rows: int, nodes: int, is_across: bool, each: int, weights: Sequence[int]
    ) -> None:
        in_step, in_loop = _in_step(grad), _TRAINING if grad else _INFERRING
        self.add_operators(nodes, grad)
        if is_across:
            self.varying_operators += in_step * nodes
            self.varying_calls += rows
        self.operators_in_loop += in_step * rows * each
        self.in_loop += rows * (in_loop.operator * each + in_loop.weight * len(weights))
        self.in_loop += (rows - 1) * sum(weights) * in_loop.element
