"""Give an example the numbers or the tensor of a pending value, during its batch or after it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from threading import Lock, get_ident
from typing import NamedTuple, TypeVar

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treefold._device.transfers import HOST
from treefold._ir.outcome import NeedsLoop, NotAnArgument
from treefold._ops.context import INSIDE_OPERATION, context
from treefold._pause.isolation import Isolation
from treefold._pause.runner import Runner, Stop
from treefold._plan.plan import Output
from treefold._ragged.arrays import Array, ints
from treefold._ragged.ragged import as_group
from treefold._record.builder import CALLS_PER_READ
from treefold._record.evaluator import all_values_of
from treefold._record.pending import (
    Anchor,
    Example,
    Pending,
    PendingGroup,
    member_type_of,
    values_of,
)
from treefold._record.recorder import Recorder
from treefold._run.executor import Executor
from treefold._torch.calls import Func
from treefold._torch.frames import users_line
from treefold._torch.internals import (
    function_mode_count,
    inside_autograd_function,
    pop_function_mode,
    push_function_mode,
    without_function_modes,
)
from treefold._torch.mode import TRAINING

Request = TypeVar("Request")
Result = TypeVar("Result")
_AS_IT_IS = nullcontext()


class Loan(NamedTuple):
    """A NumPy array that an example was given, which in a loop would share a value's memory."""

    array: Array
    numbers: bytes
    """What it held at first."""
    value: int
    calls: int
    """The length of the tape at that time."""
    example: int


class _Asked(NamedTuple):
    """One example's part in a call of `Reader.together`."""

    example: Example
    request: object
    needs: Sequence[int]
    give: Func


class Reader:
    """The `ValueSource` of a running batch. An example that reads waits until all the others do."""

    finished = False

    def __init__(self, recorder: Recorder, runner: Runner, isolation: Isolation) -> None:
        self._runner, self.isolation, self.outside = runner, isolation, recorder.outside
        self._builder, self._evaluator = recorder.builder, recorder.evaluator
        self._executor, self._weaving = recorder.evaluator.executor, recorder.weaving
        self.hidden_mode: TorchFunctionMode | None = None
        """The recorder's function mode, while it is off but no C++ frame is on the stack."""
        self._insisting: set[greenlet] = set()  # those inside `without_putting_off`
        self._requests: dict[Callable[..., Sequence[object]], list[_Asked]] = {}
        self.device = self._executor.device
        self.thread, self._turn = get_ident(), Lock()
        self.loans: list[Loan] = []
        self.alone = Counter[str]()
        """By the user's line, how often values were computed there without a pause."""
        self._wanted: list[Pending] = []
        self._fetched: dict[int, Tensor] = {}
        self.true_places: dict[int, list[Pending]] = {}
        """The indices that masks were turned into since the last round, by the mask's value."""

    def is_running(self, example: Example) -> bool:
        return example is self._builder.example and bool(context.recorder) and not self._weaving

    def read(self, x: Pending) -> Tensor:
        if get_ident() != self.thread:
            return self._for_other_thread(self.read, x)
        self.wait_for([self.own(x)], numbers=True)
        if type(x) is not PendingGroup and x._value in self._fetched:
            return self._fetched[x._value]
        with without_function_modes():
            if any(value not in self._fetched for value in values_of(x)):
                self._fetch(values_of(x))
            rows = [self._fetched[value] for value in values_of(x)]
            if type(x) is not PendingGroup:
                return rows[0]
            return torch.stack(rows) if rows else x.member_type.on(None).empty(0, HOST)

    def _fetch(self, values: Sequence[int]) -> None:
        self._fetched.update(zip(values, self._executor.fetch(values), strict=True))

    def _for_other_thread(self, get: Callable[[Pending], Tensor], x: Pending) -> Tensor:
        """Serve such threads in turn. They race with the recording, so the batch must run again."""
        self.isolation.doubt("they give a computed value to another thread")
        with self._turn:
            thread, self.thread = self.thread, get_ident()
            try:
                return get(x)
            finally:
                self.thread = thread

    def materialise(self, x: Pending) -> Tensor:
        if get_ident() != self.thread:
            return self._for_other_thread(self.materialise, x)
        self.own(x)._value  # noqa: B018  (one that is deferred is made now)
        if x._anchor:
            return x._anchor.tensor
        self.wait_for([x])
        has_no_gradient = not (x.dtype.is_floating_point or x.dtype.is_complex)
        if has_no_gradient and type(x) is Pending and x.is_cpu and x._value in self._fetched:
            with without_function_modes(), TRAINING.entered():
                return self._fetched[x._value].clone(memory_format=torch.contiguous_format)
        with self.outside.entered():
            return _tensor(self._executor, x)

    def lend(self, x: Pending, array: Array) -> None:
        """Note a NumPy array, which in a loop would share the value's memory."""
        if self.outside.mode.grad and inside_autograd_function():
            raise RuntimeError(
                "an autograd.Function that works in NumPy must be applied inside a td.batched "
                "operation, or its backward would never run."
            )
        self.loans.append(
            Loan(array, array.tobytes(), x._value, len(self._builder.tape), x.example.index)
        )

    def own(self, x: Pending) -> Pending:
        """Return a pending value, or raise if the running code may not use it."""
        if context.recorder is INSIDE_OPERATION or context.is_trying:
            raise NotAnArgument(
                f"a pending {x.row_type} reached an operation through a closure, an attribute or a "
                "shared object. Pass it as an argument, alone or in a tuple, list, dataclass or "
                "dict."
            )
        if x.example is not self._builder.example:
            raise NeedsLoop(
                f"a pending {x.row_type} belongs to example {x.example.index} and was used outside "
                "it. Examples share the model object, so keep their state in local variables"
            )
        return x

    def wait_for(self, pending: Sequence[Pending], numbers: bool = False) -> None:
        """Return once these values are computed: in one round with others' if possible.

        If their `numbers` are wanted, such a round also fetches them from a device.
        """
        if self._weaving:
            raise RuntimeError(
                "the example reads a computed value, or makes a torch call whose result's shape "
                "depends on one, and a weave would freeze the outcome. Do without weaves."
            )
        values = values_of(*pending) if len(pending) == 1 else all_values_of(pending)
        if self._are_ready(values, numbers) and not self._evaluator.failure:
            return
        self._runner.require_running()
        example = self._builder.example
        example.calls += CALLS_PER_READ
        with self._mode_shown() if self.hidden_mode else _AS_IT_IS:
            if pauses := not example.errors and self._runner.can_pause():
                self._wanted += pending
                self._pause()
        if example.errors:
            raise Stop
        if not pauses:
            with self._without_pausing():
                self._evaluator.compute(values)

    def _pause(self) -> None:
        tally = self._executor.tally
        tally.pauses += 1
        tally.looks += self.isolation.places
        self._runner.pause()

    def _without_pausing(self) -> AbstractContextManager[None]:
        """Open a block in which steps run for one example alone, and count it in `alone`."""
        self.alone[users_line()] += 1
        return self.outside.entered()

    def _are_ready(self, values: Sequence[int], numbers: bool) -> bool:
        if numbers and self.device != HOST:
            return all(value in self._fetched for value in values)
        return all(map(self._executor.layout.has, values))

    def compute_alone(self, pending: Sequence[Pending]) -> None:
        """Compute these values without a pause, so that no other example's code runs meanwhile."""
        if self._weaving:
            self.wait_for(pending)
        self.isolation.before_change(is_counted=False)
        with self._without_pausing():
            self._evaluator.compute(all_values_of(pending))

    def compute_rest(self) -> None:
        """Run all the examples' calls so far, as weights are about to change."""
        if self._weaving:
            raise RuntimeError(
                "the example changes a weight's requires_grad, which a weave would not do again. "
                "Change it between batches, or do without weaves."
            )
        self.isolation.before_change()
        with self._without_pausing():
            self._evaluator.compute_rest()
            self._executor.forget_weights()

    def is_computed(self, value: int) -> bool:
        return self._executor.layout.has(value)

    def should_put_off(
        self, pending: Sequence[Pending] | None = None, numbers: bool = False
    ) -> bool:
        """Tell whether the example cannot pause here, and these values, or any, are not ready."""
        if self._weaving or getcurrent() in self._insisting or inside_autograd_function():
            return False
        if pending is not None and self._are_ready(all_values_of(pending), numbers):
            return False
        if not self.hidden_mode and not function_mode_count():  # quickly, as is usual
            return True
        with self._mode_shown():
            return not self._runner.can_pause()

    def without_putting_off(self, function: Callable[..., Result], *args: object) -> Result:
        """Call a function during which `should_put_off` is false for this example."""
        if (current := getcurrent()) in self._insisting:
            return function(*args)
        self._insisting.add(current)
        try:
            return function(*args)
        finally:
            self._insisting.discard(current)

    def together(
        self,
        function: Callable[[list[Request]], list[Result]],
        request: Request,
        needs: Sequence[int] = (),
    ) -> Result:
        """Pause, and return this request's answer from one call of `function` for all examples.

        The values that it `needs` are computed first. An example that cannot pause, or resumes with
        no answer, calls it on its request alone.
        """
        example, answers = self._builder.example, list[Result]()
        self._runner.require_running()
        with self._mode_shown():
            if pauses := not example.errors and self._runner.can_pause():
                asked = _Asked(example, request, needs, answers.append)
                self._requests.setdefault(function, []).append(asked)
                self._pause()
        if example.errors:
            raise Stop
        if answers:
            return answers[0]
        with self.outside.entered():
            if needs and not pauses:
                self._evaluator.compute(needs)
            return function([request])[0]

    @contextmanager
    def _mode_shown(self) -> Iterator[None]:
        """Open a block in which the `hidden_mode`, if there is one, is on again."""
        mode, self.hidden_mode = self.hidden_mode, None
        if mode:
            push_function_mode(mode)
        try:
            yield
        finally:
            if mode:
                pop_function_mode()
            self.hidden_mode = mode

    def catch_up(self, tidy: Callable[[], None]) -> None:
        """Compute and fetch what the paused examples wait for. `tidy` may renumber the values."""
        wanted = [x for x in self._wanted if not x.example.errors]
        self._wanted, self._fetched = [], {}
        requests, self._requests, self.true_places = self._requests, {}, {}
        with self.outside.entered():
            asking = {f: [x for x in own if not x.example.errors] for f, own in requests.items()}
            needs = [value for asked in asking.values() for x in asked for value in x.needs]
            self._evaluator.compute(all_values_of(wanted) + needs)
            for function, asked in asking.items():
                with suppress(RuntimeError):  # each then asks alone, and the right one raises
                    answers = function([x.request for x in asked]) if asked else []
                    for x, answer in zip(asked, answers, strict=True):
                        x.give(answer)
            tidy()
            self._fetch(all_values_of(wanted))


class Ended:
    """The `ValueSource` of a batch that has ended. Without an executor, that batch failed."""

    def __init__(self, device: torch.device, executor: Executor | None = None) -> None:
        self.device, self._executor, self.finished = device, executor, executor is not None

    def materialise(self, x: Pending) -> Tensor:
        if x._anchor is None:
            if self._executor is None:
                raise RuntimeError(
                    f"a pending {x.row_type} comes from a weave, or from an example that failed or "
                    "started again, so it was never computed."
                )
            x._anchor = Anchor(_tensor(self._executor, x))
        return x._anchor.tensor

    read = materialise

    def is_running(self, example: Example) -> bool:
        return False

    def lend(self, x: Pending, array: Array) -> None:
        pass


def _tensor(executor: Executor, x: Pending) -> Tensor:
    with TRAINING.entered():
        rows = executor.read(Output(member_type_of(x), ints(values_of(x))))
        return as_group(rows) if type(x) is PendingGroup else rows[0]
