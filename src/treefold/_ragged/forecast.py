"""Take the index tensors that follow from a batch's sizes to a device in one copy.

Rules ask for them one by one, as they run. But a trace asks for the same ones in every batch, only
of other sizes. So its `Forecast` notes the requests, and later ones are worked out and sent ahead.

>>> from_sizes(lambda sizes: [sizes.cumsum()], torch.device("cpu"), np.array([2, 3]))
[tensor([2, 5])]
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treefold._device.transfers import Parcel, with_numbers
from treefold._ragged.arrays import Array

_MAX_REQUESTS = 64  # of one trace


class Request(NamedTuple):
    make: Callable[..., Sequence[Array]]
    """Computes arrays from `sizes` alone. It must be the same object each time."""
    sizes: tuple[object, ...]
    """Its arguments: numbers, and arrays that have a number for each call."""

    @property
    def key(self) -> Hashable:
        return self.make, *map(_content, self.sizes)


class _Index(NamedTuple):
    number: int


class _State(threading.local):
    sent: Mapping[Hashable, list[Tensor]] = {}
    asked: list[Request] | None = None


_state = _State()


def from_sizes(
    make: Callable[..., Sequence[Array]], device: torch.device, *sizes: object
) -> list[Tensor]:
    """Return `make(*sizes)` as read-only tensors on a device, with no copy if sent ahead."""
    request = Request(make, sizes)
    if device.type != "cpu":
        if _state.asked is not None:
            _state.asked.append(request)
        if found := _state.sent.get((device, request.key)):
            return found
    return _sent([make(*sizes)], device)[0]


class Forecast:
    """The requests that one trace has made, with each array replaced by its index in `numbers`."""

    def __init__(self) -> None:
        self._requests: dict[Request, None] = {}

    def __bool__(self) -> bool:
        return bool(self._requests)

    @contextmanager
    def noting(self, numbers: Sequence[object]) -> Iterator[None]:
        """Note the requests made in a block, which runs the trace with these numbers."""
        outer, asked = _state.asked, list[Request]()
        _state.asked = asked
        try:
            yield
        finally:
            _state.asked = outer
        # In reverse, so that the first of several equal numbers counts.
        places = {_content(x): _Index(place) for place, x in reversed([*enumerate(numbers)])}
        known = dict(self._requests)  # another thread may be reading it
        for make, sizes in asked:
            own = [places.get(_content(x)) if type(x) is np.ndarray else x for x in sizes]
            if None not in own:
                known[Request(make, tuple(own))] = None
        self._requests = dict.fromkeys(list(known)[-_MAX_REQUESTS:])

    def requests(self, numbers: Sequence[object]) -> Iterator[Request]:
        """Yield the requests that a run with these numbers will probably make."""
        for make, sizes in self._requests:
            if all(type(numbers[x.number]) is np.ndarray for x in sizes if type(x) is _Index):
                own = [numbers[x.number] if type(x) is _Index else x for x in sizes]
                yield Request(make, tuple(own))


@contextmanager
def sent_ahead(requests: Iterable[Request], device: torch.device) -> Iterator[None]:
    """Send the arrays of these requests in one copy, for `from_sizes` to find during a block."""
    arrays = {}
    for key, (make, sizes) in {x.key: x for x in requests}.items():
        with suppress(ValueError):  # two numbers that were equal once have been mistaken
            arrays[device, key] = make(*sizes)
    outer = _state.sent
    _state.sent = dict(zip(arrays, _sent(list(arrays.values()), device), strict=True))
    try:
        yield
    finally:
        _state.sent = outer


def _sent(groups: Sequence[Sequence[Array]], device: torch.device) -> list[list[Tensor]]:
    if torch.is_inference_mode_enabled():  # they are kept, and backward could not save them
        with torch.inference_mode(False):
            return _sent(groups, device)
    tensors = [torch.from_numpy(x) for arrays in groups for x in arrays]
    found = iter(Parcel(tensors).on(device) if tensors and device.type != "cpu" else tensors)
    return [[with_numbers(next(found), x) for x in arrays] for arrays in groups]


def _content(x: object) -> Hashable:
    return (x.dtype.kind, x.tobytes()) if type(x) is np.ndarray else x
