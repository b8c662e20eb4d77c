"""A weave: one example's calls, recorded once and run many times.

It refers to operations and weights by name, so it runs on whichever model is given it, with the
weights that this model has then.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple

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
from treefold._weave.names import Binder, Derived, Name, NamedSignature
from treefold._weave.reads import Checksums, first_change


class Precision(NamedTuple):
    """What the dtypes in a weave depend on."""

    dtype: torch.dtype
    autocast: tuple[tuple[str, torch.dtype], ...]


class Invocation(NamedTuple):
    """The arguments of one example."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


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

    _reads: Checksums = ()
    """What the example's own code may have read of the model, and what that held."""
    _origin: Origin | None = None
    """It runs in place of a weave that is out of date. A stored weave has none."""
    _obstacle = ""
    """Why the example could not be recorded ahead, if so. It then runs in the weave's place."""

    def __init__(
        self,
        _calls: Calls,
        _signatures: tuple[NamedSignature, ...],
        _constants: list[ConstantRows],
        _weights: list[tuple[int, Name | Derived]],
        _flags: tuple[tuple[Name, bool], ...],
        _result: Any,
        _precision: Precision,
        _size: int | None = None,
        _file: str | None = None,
        _converted: Any = ...,
    ) -> None:
        self._calls, self._signatures, self._constants = _calls, _signatures, _constants
        self._result, self._precision, self._file = _result, _precision, _file
        self._weights = _weights
        """Values that are parameters or buffers, or follow from them."""
        self._flags = _flags
        """The modules whose training flag the example read, and what it saw."""
        self._size = _size
        """If it holds several examples, how many. Its result is then a list of theirs."""
        self._converted: dict[Precision, Weave] = {} if _converted is ... else _converted

    def __getstate__(self) -> dict[str, Any]:
        """The example is left out, unless it is all that this holds."""
        state = {name: x for name, x in vars(self).items() if name != "_origin"}
        if self._obstacle and self._origin and self._origin.is_unchanged():
            state["_origin"] = Origin(self._origin.call, ())
        return state

    def __len__(self) -> int:
        return len(self._calls.table)

    def __repr__(self) -> str:
        return f"<Weave of {len(self)} calls>"


def unstorable(weave: Weave) -> str:
    return f"this weave only holds its example, so it cannot be saved: {weave._obstacle}"


def why_out_of_date(weaves: Iterable[Weave], namespace: Namespace) -> dict[int, str]:
    """By its place, why each of these weaves that cannot run on this model now cannot."""
    changes: dict[int, str | None] = {}  # by id, since weaves of one state have one tuple
    found = {}
    for index, weave in enumerate(weaves):
        if id(weave._reads) not in changes:
            changes[id(weave._reads)] = first_change(weave._reads, namespace)
        if weave._obstacle or (path := changes[id(weave._reads)]) is not None:
            found[index] = weave._obstacle or f"its example read {path!r}, which has changed since"
    return found


class Merged(NamedTuple):
    """A batch of weaves as one tape, for one model."""

    calls: Calls
    names: list[NamedSignature]
    signatures: list[Signature]
    constants: list[ConstantRows]
    """All their rows are tensors."""
    results: list[Any]
    first_values: Ints
    """For each example, what to add to the numbers in its result."""

    @property
    def maker(self) -> Callable[[int], Signature] | None:
        return partial(self.calls.maker, self.signatures) if len(self.calls.table) else None


def merge_weaves(weaves: Sequence[Weave], namespace: Namespace, setting: Setting) -> Merged:
    sizes = [1 if weave._size is None else weave._size for weave in weaves]
    first_examples = bounds(sizes)[:-1]
    first_values = bounds([weave._calls.values for weave in weaves])[:-1]
    bind, signatures = Binder(namespace, setting, current_mode()), list[Signature]()
    numbers: dict[NamedSignature, int] = {}
    renumbered: dict[tuple[NamedSignature, ...], list[int]] = {}
    groups: defaultdict[Any, list[tuple[int, Ints, Any]]] = defaultdict(list)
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
        for values, rows, device in weave._constants:
            assert not isinstance(rows, list)
            kind = device, rows.dtype, rows.shape[1:], getattr(rows, "device", None)
            groups[kind].append((first, values, rows))

    with TRAINING.entered():
        constants = [_joined(group, kind[0], setting) for kind, group in groups.items()]
        for weight, found in weights.values():
            rows = torch.stack([weight] * len(found))
            constants.append(ConstantRows(ints(found), rows, setting.away(weight.device)))
        constants = _with_lists(constants)
    calls = merge([weave._calls for weave in weaves], own_numbers, first_examples)
    results = [x for w in weaves for x in ([w._result] if w._size is None else w._result)]
    return Merged(calls, list(numbers), signatures, constants, results, first_values.repeat(sizes))


def _joined(group: list[tuple[int, Ints, Any]], device: Any, setting: Setting) -> ConstantRows:
    firsts, values, rows = zip(*group, strict=True)
    joined = torch.cat(rows) if isinstance(rows[0], Tensor) else np.concatenate(rows)
    shifted = np.concatenate(values) + ints(firsts).repeat(list(map(len, values)))
    return ConstantRows(shifted, setting.as_tensor(joined), device)


def _with_lists(constants: list[Any]) -> list[ConstantRows]:
    """The same, with tensors of many sizes together in lists."""
    types = [RowType.of_rows(rows).on(device) for _, rows, device in constants]
    many, result = of_many_sizes(set(types)), list[ConstantRows]()
    loose: defaultdict[Hashable, list[Any]] = defaultdict(list)
    for type, own in zip(types, constants, strict=True):
        (loose[type.pattern, own.rows.device] if type.pattern in many else result).append(own)
    for values, rows, devices in (zip(*group, strict=True) for group in loose.values()):
        tensors = [row for x in rows for row in x.unbind()]
        result.append(ConstantRows(np.concatenate(values), tensors, devices[0]))
    return result


def check_flags(weave: Weave, namespace: Namespace) -> None:
    for name, training in weave._flags:
        if name.find(namespace).training != training:
            then, now = ("train", "eval") if training else ("eval", "train")
            raise ValueError(
                f"a weave read the training flag of {name.text or 'the model'} under {then}(), so "
                f"it cannot run under {now}(). Weave again, or read the flag inside an operation."
            )
