"""`model.stream`: feed a scheduler from an iterable, and give its outcomes as a generator."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any

from treefold._model.examples import Each
from treefold._model.scheduler import Call, Failure, Scheduler

_AHEAD = 16  # times `max_examples`, the results that may wait behind a slow example


def calls_of(examples: Iterable[Any], kwargs: dict[str, Any]) -> Iterator[Call]:
    if isinstance(examples, Mapping | str | bytes):
        raise TypeError(
            f"a stream takes an iterable of examples, not a {type(examples).__name__}. "
            "Put one example in a list."
        )
    own = {name: x for name, x in kwargs.items() if type(x) is Each}
    if not own:
        return (Call((x,), kwargs) for x in examples)
    rows = zip(examples, *own.values(), strict=True)
    return (Call((x,), kwargs | dict(zip(own, rest, strict=True))) for x, *rest in rows)


def stream(
    scheduler: Scheduler, calls: Iterator[Call], ordered: bool, return_exceptions: bool
) -> Generator[Any, None, None]:
    numbered, done = enumerate(calls), dict[int, Any]()
    given, broken = 0, None
    with closing(scheduler):
        while True:
            new: dict[int, Call] = {}
            room = min(scheduler.room, max(_AHEAD * scheduler.max_examples - len(done), 0))
            try:
                new.update(islice(numbered, room))
            except Exception as error:  # after which `calls`, a generator, gives no more
                broken = error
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
    if broken is not None:
        raise broken
