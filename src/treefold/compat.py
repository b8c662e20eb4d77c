"""Run a script with `tensorflow` and `tensorflow_fold` standing for treefold's modules.

usage: python -m treefold.compat script.py [arguments]
"""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

__all__: list[str] = []

_INTERNALS = "array_ops math_ops init_ops random_ops clip_ops variables variable_scope"
_TARGETS = {
    "tensorflow": "treefold.graph",
    **{f"tensorflow.{x}": "treefold.graph" for x in ("compat", "compat.v1", "python")},
    **{f"tensorflow.python.{x}": "treefold.graph" for x in ("ops", "platform", "framework")},
    **{f"tensorflow.python.framework.{x}": "treefold.graph" for x in ("ops", "dtypes")},
    **{f"tensorflow.python.ops.{x}": "treefold.graph" for x in _INTERNALS.split()},
    **{
        f"tensorflow.python.ops.{x}": "treefold.graph.nn"
        for x in ("nn_ops", "rnn", "embedding_ops")
    },
    "tensorflow.python.ops.rnn_cell": "treefold.graph.contrib.rnn",
    **{
        f"tensorflow.{x}": "treefold.graph"
        for x in ("examples", "examples.tutorials", "examples.tutorials.mnist")
    },
    "tensorflow.examples.tutorials.mnist.input_data": "treefold.graph.contrib.learn.datasets.mnist",
    **{
        f"tensorflow.contrib.learn.{x}": "treefold.graph.contrib.learn"
        for x in ("python", "python.learn")
    },
    "tensorflow.python.platform.tf_logging": "treefold.graph.logging",
    **dict.fromkeys(["tensorflow_fold", "tensorflow_fold.public"], "treefold"),
    "tensorflow_fold.loom.loom": "treefold.loom",
}


def _member(module: str, name: str) -> Any:
    if f"{module}.{name}" in _TARGETS:
        return importlib.import_module(f"{module}.{name}")
    return getattr(_target(module), name)


def _target(name: str) -> Any:
    if name in _TARGETS:
        return importlib.import_module(_TARGETS[name])
    parent, _, last = name.rpartition(".")
    found = getattr(_target(parent), last)
    if not isinstance(found, ModuleType):
        raise AttributeError(f"{name} is no module")
    return found


def _own_folders(name: str, parents: Sequence[str] | None) -> list[str]:
    """The folders of a package of Fold's name in which a script may keep modules of its own."""
    if not name.startswith("tensorflow_fold"):
        return []
    around = map(str, Path(sys.argv[0]).resolve().parents)
    roots = [*around, *sys.path] if parents is None else parents
    return [str(x) for root in roots if (x := Path(root, name.rpartition(".")[2])).is_dir()]


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _TARGETS:
            return None
        try:
            _target(name)
        except AttributeError as error:
            if path:  # It may be the script's own, which Python's usual finder will look for.
                return None
            raise ImportError(str(error), name=name) from None
        spec = ModuleSpec(name, self)
        spec.submodule_search_locations = _own_folders(name, path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_member, module.__name__)


def _run_script() -> ModuleType:
    """As `python script.py` would, but for its `__spec__`, which leads spawned workers here."""
    sys.meta_path.insert(0, _Finder())
    # This is how TensorBoard is told that there is no real TensorFlow.
    sys.modules["tensorboard.compat.notf"] = ModuleType("tensorboard.compat.notf")
    script, main = Path(sys.argv[0]), ModuleType(__name__)
    sys.path[0], sys.modules[__name__] = str(script.resolve().parent), main
    vars(main).update(__file__=str(script), __spec__=__spec__)
    exec(compile(script.read_bytes(), script, "exec"), vars(main))
    return main


if __name__ == "__main__":
    del sys.argv[0]
    if not sys.argv or not Path(sys.argv[0]).is_file():
        sys.exit(f"there is no script {sys.argv[0]}\n{__doc__}" if sys.argv else __doc__)
    _run_script()
elif __name__ == "__mp_main__":
    globals().update(vars(_run_script()))
