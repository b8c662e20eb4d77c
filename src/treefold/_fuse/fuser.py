"""Find the compiled form of each of a batch's operations, or say once why there is none."""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from treefold._fuse.segment import KernelFailed, feeding_of, run_segment
from treefold._fuse.watch import Branch, Replay, Unfusable, Unknown, Watch
from treefold._ir.signature import Batch, Signature
from treefold._run.blame import profiled
from treefold._run.executor import Segment
from treefold._torch.compare import close
from treefold._torch.dry_run import dry_run, plain_saving
from treefold._torch.random_state import RandomState

if TYPE_CHECKING:
    from treefold._fuse.kernels import Compiled

CAN_FUSE = torch.__version__ >= "2.13"  # the compiler's private parts change with each release
_MAX_VARIANTS, _MAX_OPERATIONS = 8, 1024
_CPU = torch.device("cpu")
_lock = threading.RLock()
_compiled: dict[Hashable, "Compiled"] = {}
"""By variant, so that copies of a model share their kernels."""


class _BadSample(Exception):
    """The operation itself raises for these arguments."""


@dataclass
class _Operation:
    sample: Batch
    alike: tuple[int, ...]
    variants: Branch = field(default_factory=Branch)
    count: int = 0
    refused: bool = False


class Fuser:
    """What one model has learned of its operations. A copy of the model starts afresh."""

    def __init__(self) -> None:
        self._operations: dict[Hashable, _Operation] = {}
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fuser, ()

    def __call__(self, segment: Segment, default: Callable[[Segment], None]) -> None:
        """Run like steps through compiled kernels, or else by the `default` path."""
        signature = segment.signature
        loose = any(read.whole or read.pieces for step in segment.steps for read in step.reads)
        if loose or (traceable := signature.traceable()) is None:  # a kernel reads only buffers
            return default(segment)
        alike = _alike(segment)
        key = traceable.key, alike, signature.arguments, signature.mode, torch.get_num_threads()
        if key not in self._operations:
            if len(self._operations) >= _MAX_OPERATIONS:
                self._operations.clear()
            self._operations[key] = _Operation(segment.sample(), alike)
        if (operation := self._operations[key]).refused:
            return default(segment)
        kernels, reason, feeding = None, None, feeding_of(segment)
        try:
            compiled, weights = _find(operation, signature, traceable.run)
            if compiled.worth_fusing:
                with _lock:
                    kernels = compiled.kernels(tuple(not bits for bits in feeding.fed_by))
        except _BadSample:
            self._operations.pop(key, None)
        except Unfusable as error:
            reason = str(error)
        except Exception as error:
            reason = f"compiling it raised {error!r:.200}"
        try:
            if kernels:
                with profiled(signature):
                    return run_segment(kernels, segment, weights, feeding)
        except KernelFailed as error:
            # The rows of the finished steps' arguments may have been used again.
            segment = segment._replace(steps=segment.steps[error.done :])
            reason = f"its kernel raised {error.__cause__!r:.200}"
        default(segment)  # which raises if an example is to blame, and names it
        if reason:
            operation.refused = True
            self.warn(f"{signature.name} is not fused, since {reason}")

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"{message}. It takes the default path.", stacklevel=2)


def _find(
    operation: _Operation, signature: Signature, function: Callable[[Batch], Any]
) -> tuple["Compiled", Sequence[Tensor]]:
    """The compiled form of what the operation does now, and the weights that it uses."""
    sample = operation.sample
    if signature.mode.autocast or not sample.tensors[0].is_cpu:
        raise Unfusable("it runs under autocast, or not on the CPU")
    for learn in (False, True):
        if learn:
            _learn(operation, signature, function)
        with suppress(Unknown):
            with Replay([*sample.tensors, *sample.offsets], operation.variants) as replay:
                results = function(sample)
            replay.finish(results)
            return replay.branch.compiled, replay.weights
    raise Unfusable("its torch calls differ from one call to the next")


def _learn(operation: _Operation, signature: Signature, function: Callable[[Batch], Any]) -> None:
    operation.count += 1
    if operation.count > _MAX_VARIANTS:
        raise Unfusable("a number or flag that it reads keeps changing")
    with _lock, dry_run(_CPU):
        with dry_run(_CPU):  # so that the trace can make the same random draws
            watch = _vet(function, operation.sample, signature)
        types = signature.arguments, signature.results, signature.mode, torch.get_num_threads()
        if (key := (*types, operation.alike, *watch.calls)) not in _compiled:
            from treefold._fuse.kernels import Compiled
            from treefold._fuse.tracing import Joint

            compiled = Compiled(Joint(function, signature, watch.weights, operation.alike))
            # The trace was another call than the one that was watched, and sees less.
            traced = compiled.interpret(operation.sample, watch.weights)
            if not all(map(partial(close, through=watch.weights), traced, watch.outcome)):
                raise Unfusable("its trace gives other values than it does")
            _compiled[key] = compiled
    watch.add_to(operation.variants).compiled = _compiled[key]


def _alike(segment: Segment) -> tuple[int, ...]:
    """For each list, the first with as many members in every step, as children's `h` and `c`."""
    sizes: list[Any] = [None] * segment.signature.lists
    for place, slot in enumerate(segment.signature.arguments):
        if slot.list_index >= 0:
            parts = [step.reads[place].indices for step in segment.steps]
            sizes[slot.list_index] = [part.stop - part.start for part in parts]
    return tuple(map(sizes.index, sizes))


def _vet(function: Callable[[Batch], Any], sample: Batch, signature: Signature) -> Watch:
    """Watch an operation in ways that show what a trace would miss."""
    try:
        with dry_run(_CPU):
            before = RandomState.capture(_CPU)
            function(sample)  # which fills any cache that it has
            after = RandomState.capture(_CPU)
    except Exception as error:
        raise _BadSample from error
    if (before.python, before.numpy) != (after.python, after.numpy):
        raise Unfusable("it draws random numbers from Python or NumPy")
    watch = _watch(function, sample)
    if any(x.is_complex() for x in (*sample.tensors, *watch.weights, *watch.outcome)):
        raise Unfusable("it has complex numbers")
    if not all(torch.equal(x.nan_to_num(), old.nan_to_num()) for x, old in watch.before):
        raise Unfusable("it changes a buffer")
    with torch.no_grad():
        made = _watch(function, sample).made()
    if any(x() is not None for x in made):
        raise Unfusable("it keeps a tensor for later")
    # A trace takes every size to be at least two.
    slots = zip(signature.arguments, sample.tensors, strict=True)
    empty = Batch(
        2, [x if n < 0 else x[:0] for (_, n), x in slots], [0 * x for x in sample.offsets]
    )
    for other in (*(sample.take(signature.arguments, [0] * n) for n in (1, 3, 5)), empty):
        if [x[0] for x in _watch(function, other).calls] != [x[0] for x in watch.calls]:
            raise Unfusable("what it does depends on the number of rows")
    return watch


def _watch(function: Callable[[Batch], Any], sample: Batch) -> Watch:
    learns = torch.is_grad_enabled()  # as in the trace
    tensors = [x.detach().requires_grad_(learns and x.is_floating_point()) for x in sample.tensors]
    sample = sample._replace(tensors=tensors)
    watch = Watch([*sample.tensors, *sample.offsets])
    with plain_saving(), watch:
        results = function(sample)
    watch.finish(results)
    return watch
