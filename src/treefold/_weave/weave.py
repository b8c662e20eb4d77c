"""A weave: one example's calls, recorded once and run many times.

It refers to operations and weights by name, so it runs on whichever model is given it, with the
weights that this model has then.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from treefold._ir.rows import RowType
from treefold._ir.signature import Signature
from treefold._ir.tape import Calls, merge
from treefold._ir.values import ConstantRows, Setting, of_many_sizes
from treefold._ops.namespace import Namespace
from treefold._ragged.arrays import Ints, bounds, ints
from treefold._run.blame import name_example
from treefold._state.places import Place
from treefold._torch.mode import TRAINING, current_mode
from treefold._weave.format import PICKLE_TAGS, VERSION, PickleWriter, Tags, Writer, decode
from treefold._weave.names import Binder, Derived, Name, NamedSignature
from treefold._weave.reads import Checksums, first_change


class Precision(NamedTuple):
    """What the dtypes in a weave depend on."""

    dtype: torch.dtype
    autocast: tuple[tuple[str, torch.dtype], ...]


class Invocation(NamedTuple):
    """The arguments of one example."""

    args: tuple[object, ...]
    kwargs: dict[str, object]

    def of(self, function: Callable[..., object]) -> Callable[[], object]:
        return partial(function, *self.args, **self.kwargs)


class Origin(NamedTuple):
    """The example that a weave was made of, with what its mutable parts held then."""

    call: Invocation
    saved: Sequence[tuple[Place[Any], object]]

    def is_unchanged(self) -> bool:
        return all(place.holds(old) for place, old in self.saved)


# No dataclass, since Lightning copies those, field by field, to move a batch to a device.
class Weave:
    """One example's calls, as `model.weave(example)` recorded them. `model(weaves)` runs them.

    It can be pickled, and runs on any copy of the model. `len(weave)` is the number of calls.

    Examples:
        >>> model = td.autobatch(td.batched(lambda x: 2 * x))
        >>> model([model.weave(3), model.weave(4)])
        tensor([6, 8])
    """

    _reads = Checksums()
    """What the example's own code may have read of the model, and what that held."""
    _origin: Origin | None = None
    """The example, which runs in place of a weave that is out of date. A stored weave has none."""
    _obstacle = ""
    """Why the example could not be recorded ahead, if so. It then runs in the weave's place."""
    _size: int | None = None
    """If the weave holds several examples, how many. Its result is then a list of theirs."""
    _file: str | None = None

    def __init__(
        self,
        calls: Calls,
        signatures: tuple[NamedSignature, ...],
        constants: list[ConstantRows],
        weights: list[tuple[int, Name | Derived]],
        flags: tuple[tuple[Name, bool], ...],
        result: Any,
        precision: Precision,
    ) -> None:
        self._calls, self._signatures, self._constants = calls, signatures, constants
        self._result, self._precision = result, precision
        self._weights = weights
        """Values that are parameters or buffers, or follow from them."""
        self._flags = flags
        """The modules whose training flag the example read, and what it saw."""
        self._converted: dict[Precision, Weave] = {}

    def _encode(self, writer: Writer) -> object:
        parts = self._calls, self._signatures, self._constants, self._weights, self._flags
        precision = ["precision", *map(writer.encode, self._precision)]
        return ["weave", *map(writer.encode, (*parts, self._result)), precision]

    def _origin_for_copies(self) -> Origin | None:
        """Return the example only if it is all that the weave holds."""
        if self._obstacle and self._origin and self._origin.is_unchanged():
            return Origin(self._origin.call, ())
        return None

    def __copy__(self) -> Self:
        new = object.__new__(type(self))
        vars(new).update(vars(self), _origin=self._origin_for_copies())
        return new

    def __getstate__(self) -> tuple[object, ...]:
        origin = self._origin_for_copies()
        rest = self._size, self._file, self._obstacle, origin and tuple(origin.call)
        return VERSION, self._encode(PickleWriter()), self._reads.text, *rest

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):  # b897a72 and 812cf98 pickled the attributes
            vars(self).update(state, _reads=Checksums.restored(state.get("_reads", ())))
            return
        if state[0] > VERSION:
            raise ValueError(f"a pickled weave has format version {state[0]}. Upgrade treefold.")
        _, item, reads, self._size, self._file, self._obstacle, call = state
        vars(self).update(vars(decode(item, _TAGS, {})), _reads=Checksums.restored(reads))
        self._origin = call and Origin(Invocation(*call), ())

    def __len__(self) -> int:
        return len(self._calls.table)

    def __repr__(self) -> str:
        return f"<Weave of {len(self)} calls>"


WEAVE_TAGS: Tags = {"weave": Weave, "precision": Precision}
_TAGS = {**PICKLE_TAGS, **WEAVE_TAGS}


def why_out_of_date(weaves: dict[int, Weave], namespace: Namespace) -> tuple[int, str] | None:
    """Return the key of the first weave that cannot run on this model now, and the reason."""
    current = set[int]()  # by id, since weaves of one state have one tuple
    for index, weave in weaves.items():
        if weave._obstacle:
            return index, weave._obstacle
        if id(weave._reads) not in current:
            if (path := first_change(weave._reads, namespace)) is not None:
                return index, f"its example read {path!r}, which has changed since"
            current.add(id(weave._reads))
    return None


class Merged(NamedTuple):
    """A batch of weaves as one tape, for one model."""

    calls: Calls
    names: list[NamedSignature]
    signatures: list[Signature]
    constants: list[ConstantRows]
    """The rows of these are tensors, never arrays."""
    results: list[object]
    first_values: Ints
    """For each example, what to add to the numbers in its result."""

    @property
    def maker(self) -> Callable[[int], Signature] | None:
        return partial(self.calls.maker, self.signatures) if len(self.calls.table) else None


def merge_weaves(weaves: Sequence[Weave], namespace: Namespace, setting: Setting) -> Merged:
    """Join the weaves' tapes, and look up the operations and weights that they name."""
    sizes = [1 if weave._size is None else weave._size for weave in weaves]
    first_examples = bounds(sizes)[:-1]
    first_values = bounds([weave._calls.values for weave in weaves])[:-1]
    bind, signatures = Binder(namespace, setting, current_mode()), list[Signature]()
    numbers: dict[NamedSignature, int] = {}
    renumbered: dict[tuple[NamedSignature, ...], list[int]] = {}
    groups: defaultdict[Hashable, list[tuple[int, ConstantRows]]] = defaultdict(list)
    weights: dict[Name | Derived, tuple[Tensor, list[int]]] = {}
    flags: set[Hashable] = {()}
    own_numbers = []
    for index, (weave, first) in enumerate(zip(weaves, first_values.tolist(), strict=True)):
        try:
            if (own := renumbered.get(weave._signatures)) is None:
                for named in filterfalse(numbers.__contains__, weave._signatures):
                    numbers[named] = len(signatures)
                    signatures.append(bind(named))
                own = renumbered[weave._signatures] = [numbers[x] for x in weave._signatures]
            own_numbers.append(own)
            for value, name in weave._weights:
                if name not in weights:
                    weights[name] = name.find(namespace), []
                weights[name][1].append(first + value)
            if weave._flags not in flags:
                check_flags(weave, namespace)
                flags.add(weave._flags)
        except ValueError as error:
            name_example(error, int(first_examples[index]), sum(sizes))
            if weave._file:
                error.add_note(f"  file:      {weave._file}")
            raise
        for part in weave._constants:
            rows = part.rows
            assert not isinstance(rows, list)
            key = part.device, rows.dtype, rows.shape[1:], getattr(rows, "device", None)
            groups[key].append((first, part))

    with TRAINING.entered():
        constants = [_joined(group, setting) for group in groups.values()]
        for weight, found in weights.values():
            rows = torch.stack([weight] * len(found))
            constants.append(ConstantRows(ints(found), rows, setting.away(weight.device)))
        constants = _with_lists(constants)
    calls = merge([weave._calls for weave in weaves], own_numbers, first_examples)
    results = [x for w in weaves for x in ([w._result] if w._size is None else w._result)]
    return Merged(calls, list(numbers), signatures, constants, results, first_values.repeat(sizes))


def _joined(group: list[tuple[int, ConstantRows]], setting: Setting) -> ConstantRows:
    firsts, parts = zip(*group, strict=True)
    values, rows, devices = zip(*parts, strict=True)
    joined = torch.cat(rows) if isinstance(rows[0], Tensor) else np.concatenate(rows)
    shifted = np.concatenate(values) + ints(firsts).repeat(list(map(len, values)))
    return ConstantRows(shifted, setting.as_tensor(joined), devices[0])


def _with_lists(constants: list[ConstantRows]) -> list[ConstantRows]:
    """Put constants that differ only in sizes together in one list, if there are many sizes."""
    types = [RowType.of_rows(rows).on(device) for _, rows, device in constants]
    many, result = of_many_sizes(set(types)), list[ConstantRows]()
    loose: defaultdict[Hashable, list[ConstantRows]] = defaultdict(list)
    for type, own in zip(types, constants, strict=True):
        (loose[type.pattern, own.rows.device] if type.pattern in many else result).append(own)
    for values, rows, devices in (zip(*group, strict=True) for group in loose.values()):
        tensors = [row for x in rows for row in x.unbind()]
        result.append(ConstantRows(np.concatenate(values), tensors, devices[0]))
    return result


def check_flags(weave: Weave, namespace: Namespace) -> None:
    """Raise if a training flag that the example read has changed since."""
    for name, training in weave._flags:
        if name.find(namespace).training != training:
            then, now = ("train", "eval") if training else ("eval", "train")
            raise ValueError(
                f"a weave read the training flag of {name.text or 'the model'} under {then}(), so "
                f"it cannot run under {now}(). Weave again, or read the flag inside an operation."
            )
