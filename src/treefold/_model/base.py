"""What all ways of running a batch need of a model: its options, and what it has learned."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from treefold._compile.fuser import Fuser
from treefold._device.transfers import HOST, exact
from treefold._eager.recorder import EagerRecorder
from treefold._ir.containers import leaves
from treefold._ir.values import Setting
from treefold._model.results import Assemble, Results
from treefold._ops.memory import forget_outcomes
from treefold._ops.namespace import Learned, Namespace
from treefold._ops.target import unmarked
from treefold._ops.wrapper import Wrapper
from treefold._pause.sharing import Sharing
from treefold._record.recorder import Job
from treefold._run.executor import Executor
from treefold._state.reach import Wraps
from treefold._torch.internals import may_be_checkpointed
from treefold._tuning import thresholds

MAX_CALLS = 2_000_000


class ModelBase(Wraps, Wrapper):
    """A function for one example, with the options of `autobatch`."""

    _function: Callable[..., object]
    _is_traced_by_default = True

    def __init__(
        self,
        function: Callable[..., object],
        stack: bool,
        fuse: bool | None,
        max_rows: int | None,
        max_examples: int | None,
        max_calls: int | None,
        device: torch.device | str | None,
        trace: bool = False,
    ) -> None:
        limits = {"max_rows": max_rows, "max_examples": max_examples, "max_calls": max_calls}
        for name, limit in limits.items():
            if limit is not None and not (isinstance(limit, int) and limit > 0):
                raise ValueError(f"{name} must be a positive integer or None, not {limit!r}")
        owner = getattr(unmarked(function), "__self__", None)
        super().__init__(owner if isinstance(owner, nn.Module) else function)
        vars(self)["_function"] = function  # not as a child, which would change the keys
        self._stack, self._max_rows, self._max_calls = stack, max_rows, max_calls
        self._max_examples = max_examples
        self._device = None if device is None else torch.device(device)
        self._fuse, self._trace = fuse, trace

    @cached_property
    def _learned(self) -> Learned:
        return Learned()

    @cached_property
    def _fuser(self) -> Fuser | None:
        return None if self._fuse is False else Fuser(bool(self._fuse))

    @cached_property
    def _forms(self) -> dict[str, Any]:
        """The forms and types of earlier results by path, which an empty batch or list is given."""
        return {}

    def __getstate__(self) -> dict[str, object]:
        """Return the weights, function, options and result forms. A copy learns all else anew."""
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: x for name, x in state.items() if name not in _LEARNED}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({name: x for name, x in state.items() if name not in _LEARNED})
        fuse = state.get("_fuse", bool(state.get("_fuser")) or None)  # as releases stored it
        self._fuse = None if fuse is None else bool(fuse)
        self._trace = bool(state.get("_trace", self._is_traced_by_default))

    def __setattr__(self, name: str, value: Any) -> None:
        own = (
            name.startswith("_")
            or name in ("training", "forward")
            or not hasattr(self._inner, name)
        )
        (super() if own else self._inner).__setattr__(name, value)

    def _wrapped(self) -> list[object]:
        return [self._function, self._inner]

    def _namespace(self) -> Namespace:
        return Namespace(self._function, self._learned)

    def _setting(self, namespace: Namespace, examples: Sequence[object] = ()) -> Setting:
        """Choose the dtype and home device: the weights' first accelerator, or else the data's."""
        namespace.learned.note_modules(namespace.all_modules)
        devices = namespace.devices()
        given = devices or [x.device for x in leaves(examples[:1]) if isinstance(x, Tensor)]
        home = exact(self._device) if self._device else next((x for x in given if x != HOST), None)
        setting = namespace.setting(home)
        return setting._replace(is_spread=any(x != setting.device for x in devices))

    def _fuser_for(self, namespace: Namespace, setting: Setting) -> Fuser | None:
        """Return the fuser if this batch can use it, and warn if it cannot."""
        if self._fuser and not is_on_host(setting):
            self._fuser.warn("only a model on the CPU is fused")
            return None
        if self._fuse is None and may_be_checkpointed():  # whose two runs must go the same way
            return None
        return self._fuser

    def _job(self, examples: Sequence[object], total: int | None, may_fuse: bool = True) -> Job:
        """Set up a batch like these examples. `total` is their number, for errors."""
        setting = self._setting(namespace := self._namespace(), examples)
        fuser = self._fuser_for(namespace, setting) if may_fuse else None
        executor = Executor(total, setting.device, self._max_rows, fuser)
        # What earlier batches taught must not send a checkpoint's two runs different ways.
        is_large = total is None or total >= thresholds.traced_examples
        traces = self._trace and is_large and not may_be_checkpointed()
        return Job(namespace, setting, executor, self._max_calls, traces)

    def _collect(self, results: Results, returned: Sequence[object]) -> Assemble:
        return (self._stacked if self._stack else self._separate)(results, returned)

    def _stacked(self, results: Results, returned: Sequence[Any]) -> Assemble:
        return results.stacked(returned)

    def _separate(self, results: Results, returned: Sequence[Any]) -> Assemble:
        return results.separate(returned)

    def _sharing(self, namespace: Namespace | None = None) -> Sharing:
        """Return what is known of the state that the examples share, under today's flags."""
        flags = (namespace or self._namespace()).flags()
        return self._learned.of(Sharing, self._function, key=flags)

    def _may_loop(self, setting: Setting) -> bool:
        """Tell whether a plain loop may replace batching where it is faster.

        It counts only the calls of modules, so a low limit on calls rules it out.
        """
        is_limited = (self._max_calls or MAX_CALLS) < MAX_CALLS or self._device
        return not (is_limited or setting.is_spread or setting.device.type == "meta")

    def _forget(self) -> None:
        """Drop all that was learned, which an interrupt may have left half written."""
        vars(self).pop("_learned", None)

    def _forget_outcomes(self) -> None:
        """Drop the results of probes, since an operation no longer does what one found."""
        forget_outcomes()
        self._learned.probes.clear()

    def _weaver(self, total: int | None) -> EagerRecorder:
        """Return a recorder that runs nothing. `total` is the number of examples, for errors."""
        return EagerRecorder(self._job((), total, may_fuse=False))


_LEARNED = frozenset(["_learned", "_fuser", "_names", "_experiences"])
"""The attributes that are not stored. The last two are only in pickles of earlier releases."""


def is_on_host(setting: Setting) -> bool:
    return setting.device == HOST and not setting.is_spread
