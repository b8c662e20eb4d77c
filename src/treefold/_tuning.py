"""The thresholds at which fast paths start, and counts of the paths that batches have taken.

Neither changes a result. Tests lower a threshold to reach a path with small inputs, and read the
counts to show that a fast path is still taken.
"""

from dataclasses import dataclass

import torch

from treefold._torch.internals import processor_name


def _is_onednn_faster() -> bool:
    """Tell whether this is an AMD processor with AVX-512, which torch's MKL leaves unused."""
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in processor_name()
    )


@dataclass(slots=True)
class Thresholds:
    """The sizes from which an optimisation repays its cost."""

    shortcut_calls: int = 16
    """The calls of one marked operation after which it gets a shortcut."""
    shortcut_torch_calls: int = 2
    """The same for one kind of torch call."""
    matcher_calls: int = 16
    """The calls with objects of one outline after which that gets a matcher."""
    traced_examples: int = 2
    """The examples in a batch from which unmarked code is traced."""
    traced_torch_calls: int = 2
    """The torch calls from which an unmarked function is traced."""
    loss_before_loop: int = 3000
    """The torch calls' worth of time that batching must lose before a model runs as a loop."""
    lockstep_dearness: float = 1
    """How many times the tape's cost lockstep may have, and still be taken."""
    is_lockstep_first: bool = False
    """Whether lockstep is tried before a batch has been recorded."""
    is_strict: bool = False
    """Whether an error in lockstep is raised, and not left for the tape to find again."""
    recycled_numbers: int = 2**20
    """The numbers in a plan's buffers from which their rows are used again."""
    step_numbers: int = 2**22
    """The numbers in one result from which a step without gradients or a tape is halved."""
    message_numbers: int = 2**14
    """The numbers on a step's edges from which sorting those pays, for one sparse product."""
    carried_numbers: int = 2**14
    """The float32 numbers in one call's argument from which it stays where it is between rounds."""
    deferred_weight: int = 2**12
    """The numbers in a weight on the host from which its gradient is made once for all steps."""
    parts_data: bool = True
    """Whether calls on data alone get steps of their own, which backward never enters."""
    freed_bytes: int = 2**22
    """The bytes that a run without gradients must make before it frees values on the way."""
    garbage_bytes: int = 2**22
    """The bytes of unused values from which the tape starts afresh."""
    max_garbage_bytes: int = 2**26
    """The bytes that cannot be dropped yet, beyond which a stream starts no new example."""
    emitted_bytes: int = 2**21
    """The bytes that compiled backward code emits before torch takes them, while still in cache."""
    seconds_before_compiling: float = 0.3
    """How long a model must have run, as counts estimate that. At 0, all is compiled at once."""
    kernel_nodes: int = 2
    """The nodes of a trace that a kernel must take the place of."""
    tile_bytes: int = 2**18
    """The scratch memory of the calls that a trace's kernel takes together."""
    prefers_onednn: bool = _is_onednn_faster()
    """Whether large products go to oneDNN."""
    onednn_side: int = 2
    """The shortest side of a matrix that goes to oneDNN."""
    onednn_multiplications: int = 2**22
    """The multiplications in the smallest product that goes to oneDNN."""
    onednn_rows: int = 64
    """The rows from which a step without gradients is searched for products, which slows it."""


@dataclass(slots=True)
class Counts:
    """How often this process has taken each path. Threads may lose counts of one another."""

    general_calls: int = 0
    """Calls that were recorded without a shortcut."""
    probes: int = 0
    """Probes of `td.batched` operations."""
    traces: int = 0
    """Tries at tracing a function."""
    plans: int = 0
    """Plans of calls that were made."""
    steps: int = 0
    """Steps that were run."""
    compiled_steps: int = 0
    """Those among `steps` that ran in compiled code."""
    kernel_calls: int = 0
    """Calls of the kernels that traces are compiled to."""
    stretches: int = 0
    """Stretches of a trace's nodes that ran one call at a time, since that cost less."""
    appended_in_place: int = 0
    """Times that a cache grew without a copy."""
    sparse_products: int = 0
    """Gathers and sums over edges that ran as one product."""
    untaped_batches: int = 0
    """Batches that ran as one traced call, without a tape."""
    lockstep_batches: int = 0
    """Batches that ran in lockstep."""
    lockstep_rounds: int = 0
    """Rounds of streams that did."""
    scans: int = 0
    """Loops in lockstep that ran compiled, with no Python between their turns."""
    replays: int = 0
    """Batches in lockstep that backward had to make again, to follow their dead calls."""
    looped_examples: int = 0
    """Examples that ran as plain Python."""
    compactions: int = 0
    """Times that a tape started afresh."""
    recycled_plans: int = 0
    """Plans that use rows of their buffers again."""
    deferred_gradients: int = 0
    """Uses of a weight whose gradient is made once for all steps."""
    onednn_products: int = 0
    most_buffer_rows: int = 0
    """The rows of the largest buffer that a plan has needed."""


thresholds, counts = Thresholds(), Counts()
