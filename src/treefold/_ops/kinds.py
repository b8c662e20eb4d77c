"""Make the kinds of one batch's calls, with what the model has learned about them before."""

from collections.abc import Hashable, Sequence

from treefold._ir.structure import Structure
from treefold._ir.values import Setting
from treefold._ops.memory import Memory
from treefold._ops.namespace import Namespace
from treefold._ops.probe import Prober
from treefold._ops.target import Target, identity
from treefold._ops.traced import TracedKind
from treefold._ops.traces import Traces
from treefold._ops.versions import TracedFunctions, Version
from treefold._torch.internals import caches_parametrizations, has_global_hooks
from treefold._torch.mode import Mode


class Kinds:
    """The maker of kinds for one batch, which runs under these function modes."""

    def __init__(
        self, namespace: Namespace, setting: Setting, function_modes: Sequence[object]
    ) -> None:
        self._namespace, self._setting = namespace, setting
        training = next((module.training for module in namespace.modules()), None)
        self._circumstances = setting, training, *map(type, function_modes)
        self.prober = Prober(namespace.learned.probes, self._circumstances, setting.device)
        self._functions = namespace.learned.of(TracedFunctions)
        self._functions.clock += 1
        self._versions: dict[Hashable, Version] = {}

    def traced(
        self, target: Target, pattern: Structure, mode: Mode, extra: Hashable = ()
    ) -> TracedKind:
        """Make a kind for code that is written for one example. `extra` parts it from others."""
        version = self._version_of(target) if target.is_traced else None
        extra = (extra, has_global_hooks(), caches_parametrizations()) if version else ()
        store = version.traces if version else None
        memory = Memory(target, pattern, mode, self._circumstances, extra, store=store)
        if (traces := memory.recall()) is None:
            memory.remember(traces := Traces())
        return TracedKind(target, pattern, mode, self._namespace, self._setting, traces, version)

    def _version_of(self, target: Target) -> Version:
        """Return the version of a traced function for the present state of all that it reads."""
        last = self._versions.get(key := identity(target.function))
        if last is None or not (last.obstacle or not last.snapshot.changes(bulk=False)):
            versions = self._functions.versions_of(target)
            last = self._versions[key] = versions.current(is_new_batch=last is None)
        return last
