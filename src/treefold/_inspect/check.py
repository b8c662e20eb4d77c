"""`check`: compare a batch with one call at a time, and find the operation to blame."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treefold._eager.recorder import apart
from treefold._inspect.explain import require_autobatch
from treefold._ir.containers import leaves
from treefold._ir.signature import Batch
from treefold._journal import Journal, journaling
from treefold._model.examples import for_example, has_weaves
from treefold._model.model import Autobatch
from treefold._model.results import without_steps
from treefold._model.ways import batch_of, run_batch
from treefold._ops.context import switched
from treefold._ragged.jagged import Jagged
from treefold._ragged.ragged import Ragged
from treefold._run.blame import StepRun, name_example, name_operation
from treefold._state.dry_run import dry_run
from treefold._torch.calls import Args
from treefold._torch.compare import close, gradients_of, uneven
from treefold._torch.mode import Mode, current_mode

Fault = tuple[int, str]
"""A row of a step, and what is wrong with its call."""

_MIXES_GRADIENTS = "mixes rows: a call's gradient depends on the others in its step"
_DROPOUTS = {
    F.dropout,
    F.dropout1d,
    F.dropout2d,
    F.dropout3d,
    F.alpha_dropout,
    F.feature_alpha_dropout,
}


def check(model: Autobatch, /, *args: object, **kwargs: object) -> None:
    """Raise an `AssertionError` unless `model(*args, **kwargs)` equals one call at a time.

    Output and gradients are compared, and the error names the operation that mixes rows. It also
    finds a row of a stacked result that would make gradients NaN even if the loss masked it.
    Dropout is off meanwhile. If anything else is random, only the independence of each step's rows
    can be checked. Weights, gradients, buffers and random state stay as they are.

    Args:
        model: What `autobatch` or `Compiler.create` gave.
        *args: The batch, as for the model.
        **kwargs: Likewise.

    Raises:
        AssertionError: If a value or gradient differs.
        TypeError: If `model` is another kind of object.

    Examples:
        >>> td.check(td.autobatch(nn.Linear(2, 3)), torch.randn(5, 2))
    """
    require_autobatch(model)
    (examples, kwargs), namespace = batch_of(args, kwargs), model._namespace()
    setting = model._setting(namespace, examples)
    journal = Journal(is_for_check=True)

    def one_at_a_time() -> object:
        if has_weaves(examples):
            singly = copy.copy(model)
            singly._max_rows = 1
            return run_batch(singly, examples, kwargs)
        run = for_example(model._function, examples, kwargs)
        with switched(setting=setting):
            return without_steps(model._collect, setting, {}, [*map(run, range(len(examples)))])

    @contextmanager
    def checking() -> Iterator[None]:
        mode = Mode(grad=True, autocast=current_mode().autocast)
        with apart(), mode.entered(), switched(checks_rows=False):
            yield

    with checking(), _WithoutDropout() as dropout:
        with dry_run(setting.device, namespace.modules(), swaps=True) as seen, journaling(journal):
            actual = _tensors(run_batch(model, examples, kwargs))
        steps = [x for x in journal.entries if type(x) is StepRun]
        with dry_run(setting.device, namespace.modules(), swaps=True):
            _blame(steps, _mixes_rows, len(examples))
            masked = actual if model._stack else []  # a result of its own can simply be left out
            if not _finite(gradients_of(masked, _weights(masked), torch.zeros_like)):
                _blame(steps[::-1], _infinite_derivative, len(examples))
                raise AssertionError("the gradients are not finite, even where the loss is ignored")
            if not seen.random and examples:
                _compare(actual, _tensors(one_at_a_time()))
    if examples and not (seen.random or dropout.was_on):
        # That run showed its steps. This one goes the usual way, compiled or in lockstep.
        with checking(), dry_run(setting.device, namespace.modules(), swaps=True):
            with journaling(Journal()):
                actual = _tensors(run_batch(model, examples, kwargs))
            _compare(actual, _tensors(one_at_a_time()))


def _compare(actual: list[Tensor], expected: list[Tensor]) -> None:
    weights = _weights(actual + expected)
    if len(actual) != len(expected) or not all(map(close, actual, expected)):
        wrong = "values"
    elif not all(map(close, *(gradients_of(xs, weights, uneven) for xs in (actual, expected)))):
        wrong = "gradients"
    else:
        return
    raise AssertionError(
        f"the batch's {wrong} differ from those of one call at a time, though no step mixes its "
        "rows' results. Does an operation read an attribute that the example changes, keep state "
        "between calls, or scale its weights' gradients by what else is in the batch?"
    )


def _blame(steps: list[StepRun], find: Callable[[StepRun], Fault | None], total: int) -> None:
    """Raise for the first step in which `find` sees a fault, naming its example and operation."""
    for step in steps:
        if step.signature.singly:
            continue
        with step.signature.mode.entered():
            found = find(step)
        if found:
            error = AssertionError(f"operation {step.signature.name} {found[1]}")
            name_example(error, int(step.examples[found[0]]), total)
            name_operation(error, step.signature.name, step.signature.arguments)
            raise error


def _mixes_rows(step: StepRun) -> Fault | None:
    if step.batch.sizes is not None or not step.batch.tensors:  # it was written for one example
        return None
    found = _differs_alone(step)
    if not found or found[1] != _MIXES_GRADIENTS:
        return found
    # At a tie, as in `max`, a product's last bit decides where the gradient goes, and that bit
    # may depend on the number of rows. So ask again, a little away from any tie.
    nudged = [x * (1 + uneven(x) / 100) if x.is_floating_point() else x for x in step.batch.tensors]
    try:
        return _differs_alone(step._replace(batch=step.batch._replace(tensors=nudged))) and found
    except Exception:  # which the operation does not take
        return found


def _differs_alone(step: StepRun) -> Fault | None:
    """Find a call whose result or gradient changes when it runs without the rest of its step."""
    signature, rows = step.signature, step.batch.rows
    batch = _differentiable(step.batch)
    device = batch.tensors[0].device
    with dry_run(device) as seen:
        results = list(signature.run(batch))
    gradients = gradients_of(results, batch.tensors, uneven)
    cotangents = Batch(rows, list(map(uneven, results)), batch.offsets)
    mixed = "mixes rows: a call's result depends on the others in its step"
    for row in range(rows):
        own = batch._replace(tensors=results).take(signature.results, [row]).tensors
        if seen.random:
            # The same draws for as many rows, with every other row replaced by this one.
            if signature.lists or row not in (0, rows - 1):
                continue
            with dry_run(device):
                again = signature.run(batch.take(signature.arguments, [row] * rows))
            if not all(map(close, own, (x[row : row + 1] for x in again))):
                return row, mixed
            continue
        single = _differentiable(batch.take(signature.arguments, [row]))
        try:
            alone = list(signature.run(single))
        except Exception as error:
            return row, f"mixes rows, or needs several: for one call alone it raises {error!r}"
        if not all(map(close, own, alone)):
            return row, mixed
        weights = dict(
            zip(map(id, alone), cotangents.take(signature.results, [row]).tensors, strict=True)
        )
        expected = gradients_of(alone, single.tensors, lambda x: weights[id(x)])  # noqa: B023
        own = batch._replace(tensors=gradients).take(signature.arguments, [row]).tensors
        if len(weights) == len(alone) and not all(map(close, own, expected)):
            return row, _MIXES_GRADIENTS
    return None


def _infinite_derivative(step: StepRun) -> Fault | None:
    for row in range(step.batch.rows):
        single = _differentiable(step.batch.take(step.signature.arguments, [row]))
        results = [x.rows if type(x) is Jagged else x for x in step.signature.run(single)]
        if not _finite(gradients_of(results, _weights(results), torch.zeros_like)):
            return row, (
                "has no finite derivative for one of its calls. That makes its whole step's "
                "gradients NaN, even if the loss masks its row of the stacked result. Keep it away "
                "from such points, or give autobatch stack=False and leave that result out."
            )
    return None


def _differentiable(batch: Batch) -> Batch:
    tensors = [x.rows if type(x) is Jagged else x for x in batch.tensors]  # of one call, if jagged
    copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
    return batch._replace(tensors=copies)


def _tensors(result: object) -> list[Tensor]:
    found = leaves(result)
    for x in found:
        if isinstance(x, Ragged):
            found += [x.values, x.offsets]
    return [x for x in found if isinstance(x, Tensor)]


def _weights(outputs: Sequence[Tensor]) -> list[Tensor]:
    """List every leaf of the outputs' graph, so that closures count as well as parameters."""
    stack: list[Any] = [x.grad_fn for x in outputs]
    seen, found = {None}, []
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            stack += [child for child, _ in node.next_functions]
            if hasattr(node, "variable"):
                found.append(node.variable)
    return found


def _finite(tensors: Sequence[Tensor]) -> bool:
    return all(bool(x.isfinite().all()) for x in tensors)


class _WithoutDropout(TorchFunctionMode):
    was_on = False

    def __torch_function__(self, func: Any, _: object, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.was_on |= func in _DROPOUTS and bool(kwargs.get("training") and kwargs.get("p"))
        return func(*args, **(kwargs | {"training": False} if func in _DROPOUTS else kwargs))
