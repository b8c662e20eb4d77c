"""Count what recording and running examples has taken, and what a loop would have."""

from dataclasses import dataclass, fields

from treefold._ir.signature import Signature

# An operator's cost with its node and its backward, over that without. A loop also adds up the
# weights' gradients at every call.
_WITH_GRADIENT, _IN_LOOP_WITH_GRADIENT = 3, 4.5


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
    recorders: int = 0
    pauses: int = 0
    looks: int = 0
    """Places of shared state that were compared at those."""
    plans: int = 0
    steps: int = 0
    operators: int = 0
    """The operators that the steps ran."""
    varying_operators: int = 0
    """Those among them that ran on calls of different sizes."""
    packed: int = 0
    """The tensors that were packed or handed out, in a batch without a tape."""
    reads: int = 0
    """How often an example's values were read as real tensors."""
    differentiated: float = 0
    """For each backward pass that examples made, the `loop_operators` so far."""
    loop_operators: float = 0
    """The torch calls that a loop would have made in place of the recorded calls."""
    spared: float = 0
    """How many more elements of weights a loop would have read than the steps did."""
    beats_any_loop: bool = False
    """Whether compiled code has run, or code for a batch, which a loop can only call slowly."""

    def clear(self) -> None:
        for field in fields(self):
            setattr(self, field.name, field.default)

    def add_step(self, signature: Signature, rows: int) -> None:
        trace, is_whole = signature.trace, signature.trace and not signature.kind.is_torch_call
        in_step = _WITH_GRADIENT if signature.mode.grad else 1
        operators = in_step * (len(trace.nodes) if is_whole else 1)
        self.operators += operators
        self.varying_operators += operators * signature.is_across
        self.operators += in_step * rows * signature.singly
        weight = _IN_LOOP_WITH_GRADIENT if signature.mode.grad else 1
        self.loop_operators += weight * rows * (trace.torch_calls if is_whole else 1)
        weight_size = signature.kind.weight_size + (trace.weight_size if is_whole else 0)
        self.spared += weight * (rows - 1) * weight_size
