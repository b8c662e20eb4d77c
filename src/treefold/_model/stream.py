"""`model.stream`: feed a scheduler from an iterable, and give its outcomes as a generator."""

from collections.abc import Generator, Iterable, Mapping
from contextlib import closing

from treefold._model.examples import Each, Source
from treefold._model.scheduler import Failure, Scheduler
from treefold._weave.weave import Invocation

_AHEAD = 16  # times `max_examples`, the results that may wait behind a slow example


class Invocations:
    """The calls of a stream, which are made of its iterable's items only when there is room."""

    def __init__(self, examples: Iterable[object], kwargs: dict[str, object]) -> None:
        if isinstance(examples, Mapping | str | bytes):
            raise TypeError(
                f"a stream takes an iterable of examples, not a {type(examples).__name__}. "
                "Put one example in a list."
            )
        self._source, self._kwargs, self._count = Source(examples), kwargs, 0
        self.error: Exception | None = None
        """What the iterable has raised, after which it is asked no more."""

    def take(self, count: int) -> dict[int, Invocation]:
        """Return up to this many further calls, by their index in the stream."""
        items, calls = list[object](), dict[int, Invocation]()
        own = {name: x.items for name, x in self._kwargs.items() if type(x) is Each}
        try:
            self._source.take(0 if self.error else count, items)
        except Exception as error:
            self.error = error
        total, has_ended = self._count + len(items), len(items) < count
        for name, column in own.items():
            if not self.error and (len(column) < total or (has_ended and len(column) > total)):
                self.error = ValueError(f"{name} does not have one item for each example")
            del items[max(len(column) - self._count, 0) :]
        for index, item in enumerate(items, self._count):
            calls[index] = Invocation((item,), self._kwargs | {k: x[index] for k, x in own.items()})
        self._count += len(items)
        return calls


def stream(
    scheduler: Scheduler, calls: Invocations, ordered: bool, return_exceptions: bool
) -> Generator[object, None, None]:
    """Yield each call's result, or without `ordered` its index and result as soon as it ends."""
    done, given = dict[int, object](), 0
    with closing(scheduler):
        while True:
            ahead = _AHEAD * scheduler.max_examples - len(done) - len(scheduler.held)
            new = calls.take(min(scheduler.room, max(ahead, 0)))
            if not (new or len(scheduler)):
                break
            done |= scheduler.advance(new)
            while (index := given if ordered else next(iter(done), -1)) in done:
                outcome, given = done.pop(index), given + 1
                if type(outcome) is Failure:
                    if not return_exceptions:
                        raise outcome.error
                    outcome = outcome.error
                yield outcome if ordered else (index, outcome)
    if calls.error is not None:
        raise calls.error
