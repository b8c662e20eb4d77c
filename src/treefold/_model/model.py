"""`autobatch`: a module over a batch of examples, from a function of one.

This module has the public methods. `ways` chooses how a batch runs.
"""

from collections.abc import Generator, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from treefold._eager.recorder import apart
from treefold._journal import current, journaling
from treefold._model.base import MAX_CALLS, ModelBase
from treefold._model.collation import Collator, Schedule
from treefold._model.operation import Code, require_code
from treefold._model.scheduler import Scheduler
from treefold._model.server import Server
from treefold._model.stream import Invocations, stream
from treefold._model.ways import batch_of, run_batch
from treefold._ops.context import refuse_if_trying
from treefold._record.thread_state import restoring
from treefold._torch.frames import warn
from treefold._torch.internals import outside_dynamo
from treefold._torch.modules import is_rebuilt_by_ddp
from treefold._weave.weave import Invocation, Weave
from treefold._weave.weaving import weave_one

_REBUILT = (
    "DistributedDataParallel with device_ids copies every list, tuple and dict of a batch, which "
    "is slow and loses their classes and sharing. Leave out device_ids, or give it "
    "td.each(examples) or what model.collate returns."
)


class Autobatch(ModelBase):
    """What `autobatch` returns: a module with the weights and `state_dict` keys of `.module`.

    Examples:
        >>> model = td.autobatch(lambda x: x.sum())
        >>> model([torch.ones(2), torch.ones(5)])
        tensor([2., 5.])
    """

    def forward(self, *args: object, **kwargs: object) -> Any:
        """Run a batch. An example's exception gets its place as `example_index`.

        Args:
            *args: For each argument of the function, an item for each example. Or else a list of
                weaves, or a `Schedule`.
            **kwargs: Go to every example whole, unless they come from `each`.

        Returns:
            The results, stacked item by item, with lists as `Ragged`.

        Raises:
            ValueError: If the arguments differ in length, or the results cannot be stacked.
        """
        refuse_if_trying("runs a batch of its own")
        run = partial(self._forward, args, kwargs)
        return outside_dynamo(partial(restoring, run, self._forget))

    def _forward(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        with apart(), journaling(None) if current.journal else nullcontext():
            schedule = args[0] if len(args) == 1 and not kwargs else None
            if isinstance(schedule, Schedule) and (x := schedule._run(self)) is not NotImplemented:
                return x
            if is_rebuilt_by_ddp(self) and _is_nested(args, 4):
                warn(_REBUILT)
            return run_batch(self, *batch_of(args, kwargs))

    @property
    def collate(self) -> Collator:
        """A `DataLoader`'s `collate_fn`, which records and schedules the batch in its worker."""
        return Collator(self)

    def weave(self, *args: object, **kwargs: object) -> Weave:
        """Record one example's calls, so that later batches need not run its Python again.

        Args:
            *args: The example's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A `Weave`, to give to the model in place of the example.

        Raises:
            RuntimeError: If the example reads a computed value or draws random numbers.
        """

        call = Invocation(args, kwargs)

        def weave() -> Weave:
            with apart():
                return weave_one(partial(self._weaver, 1), self._namespace(), call)

        return restoring(weave, self._forget)

    def stream(
        self,
        examples: Iterable[object],
        *,
        max_examples: int = 64,
        ordered: bool = True,
        return_exceptions: bool = False,
        **kwargs: object,
    ) -> Generator[Any, None, None]:
        """Give each example's result, without gradients. A new example starts as one finishes.

        Args:
            examples: Any iterable of examples or weaves, an endless one too.
            max_examples: The most examples in progress.
            ordered: If false, give `(index, result)` as each is done.
            return_exceptions: Give a failed example's exception in its place, and go on.
            **kwargs: Go to every example.

        Returns:
            A generator. Closing it, or dropping it, unwinds the examples in progress.

        Raises:
            Exception: That of an example or of the iterable, after the results that come before it.

        Examples:
            >>> import itertools
            >>> model = td.autobatch(td.batched(lambda x: x * x))
            >>> list(itertools.islice(model.stream(itertools.count()), 3))
            [tensor(0), tensor(1), tensor(4)]
        """
        scheduler = Scheduler(self, max_examples, in_order=ordered)
        return stream(scheduler, Invocations(examples, kwargs), ordered, return_exceptions)

    def serve(self, *, max_examples: int = 64, max_queue: int = 1024) -> Server:
        """Run requests from threads or asyncio together, without gradients, on a thread of its own.

        Args:
            max_examples: The most requests in progress.
            max_queue: How many more may wait. Any further one is refused.

        Returns:
            A `Server`. Leaving its `with` block finishes the requests that it has accepted.

        Raises:
            ValueError: If a limit is out of range.

        Examples:
            >>> with td.autobatch(td.batched(lambda x: x * x)).serve() as server:
            ...     server.submit(3).result()
            tensor(9)
        """
        return Server(Scheduler(self, max_examples), max_queue)

    def __repr__(self) -> str:
        return f"autobatch({self._function!r})"


def _is_nested(x: object, depth: int) -> bool:
    if not depth or not isinstance(x, list | tuple | dict):
        return not depth
    return any(_is_nested(y, depth - 1) for y in (x.values() if isinstance(x, dict) else x))


def autobatch(
    f: Code,
    *,
    stack: bool = True,
    trace: bool = True,
    fuse: bool | None = None,
    max_rows: int | None = None,
    max_examples: int | None = None,
    max_calls: int | None = MAX_CALLS,
    device: torch.device | str | None = None,
) -> Autobatch:
    """Turn a module, function or method for one example into a module for a batch of them.

    The result maps `f` over its positional arguments, as `map` does, and runs the calls that the
    examples make as a few batched steps. Keyword arguments go to every example whole, unless
    they come from `each`.

    Args:
        f: The model for one example. It, or a method's owner, becomes `.module`.
        stack: Stack the results by example, with lists as `Ragged`. If false, give a plain list.
        trace: Trace code that is not marked, so that its Python runs once and not for each example.
            False helps in a debugger.
        fuse: None compiles what runs often to C++, if there is a compiler. True compiles at once,
            and warns about what it cannot compile. False never compiles.
        max_rows: The most calls in one step.
        max_examples: The most examples in progress. The next starts when one finishes.
        max_calls: The most calls by one example, which stops one that never ends.
        device: Where values go. By default, where the weights are, or else the examples.

    Returns:
        An `Autobatch` module. Its results are stacked along a new first axis, in order.

    Raises:
        TypeError: If `f` is a class, or is not callable.
        ValueError: If a limit is not a positive integer or None.

    Examples:
        >>> add = td.batched(torch.add)
        >>> def total(tree):
        ...     return add(total(tree[0]), total(tree[1])) if isinstance(tree, tuple) else tree
        >>> td.autobatch(total)([(1, (2, 3)), (4, 5), 6])
        tensor([6, 9, 6])
    """
    require_code(f, "autobatch")
    return Autobatch(f, stack, fuse, max_rows, max_examples, max_calls, device, trace)
