"""Checkpoints: `<path>.safetensors`, and a file `checkpoint` beside it that names the latest."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from treefold._files import load_tensors, save_tensors, write_atomically
from treefold.graph._dims import show
from treefold.graph._session import Session
from treefold.graph._tensor import Operand
from treefold.graph._variables import Variable, global_variables
from treefold.graph.errors import InvalidArgumentError, NotFoundError

_FORMAT, _VERSION, _INDEX = "treefold checkpoint", 1, "checkpoint"
PathLike = str | os.PathLike[str]


def _file(save_path: PathLike) -> Path:
    return Path(f"{os.fspath(save_path)}.safetensors")


class Saver:
    """Saves and restores variables by name: the global ones, a list, or a dict from saved names."""

    def __init__(
        self,
        var_list: Iterable[Variable] | Mapping[str, Variable] | None = None,
        *,
        max_to_keep: int | None = 5,
    ) -> None:
        variables = global_variables() if var_list is None else var_list
        named = isinstance(variables, Mapping)
        pairs = [*variables.items()] if isinstance(variables, Mapping) else [*enumerate(variables)]
        if not pairs:
            raise ValueError("there are no variables to save")
        if odd := [x for _, x in pairs if not isinstance(x, Variable)]:
            raise TypeError(f"only variables can be saved, not {odd[0]!r:.80}")
        self._variables = {str(key) if named else x.op.name: x for key, x in pairs}
        self._max_to_keep = max_to_keep
        self._kept: list[Path] = []

    def save(self, sess: Session, save_path: PathLike, global_step: Any = None) -> str:
        """Write a checkpoint, and return its path: `save_path`, with `-<step>` if one is given."""
        path = os.fspath(save_path)
        step = sess.run(global_step) if isinstance(global_step, Operand) else global_step
        path += "" if step is None else f"-{int(step)}"
        self._require_graph(sess)
        run, file = sess._start(), _file(path).absolute()
        values = {name: run.read(variable) for name, variable in self._variables.items()}
        file.parent.mkdir(parents=True, exist_ok=True)
        save_tensors(file, values, _FORMAT, _VERSION)
        index = {"version": _VERSION, "latest": os.path.basename(path)}
        write_atomically(file.with_name(_INDEX), json.dumps(index).encode())
        self._kept = [*(old for old in self._kept if old != file), file]
        while self._max_to_keep and len(self._kept) > self._max_to_keep:
            self._kept.pop(0).unlink(missing_ok=True)
        return path

    def restore(self, sess: Session, save_path: PathLike | None) -> None:
        """Set all the variables, or if that fails, none. They need no initialising first."""
        if save_path is None or not _file(save_path).is_file():
            raise ValueError(f"there is no checkpoint at {save_path!r}")
        self._require_graph(sess)
        run, saved = sess._start(), load_tensors(_file(save_path), _FORMAT, _VERSION)
        for name, variable in self._variables.items():
            if (value := saved.get(name)) is None:
                raise NotFoundError(f"checkpoint {save_path} has no variable {name!r}")
            if (value.shape, value.dtype) != (variable._dims, variable.dtype._torch):
                raise InvalidArgumentError(
                    f"checkpoint {save_path} holds {name!r} with shape {show(value.shape)} and "
                    f"dtype {value.dtype}, which does not fit {variable!r}"
                )
            run.write(variable, value)
        run.commit()

    def _require_graph(self, sess: Session) -> None:
        if any(variable.graph is not sess.graph for variable in self._variables.values()):
            raise ValueError("the saver's variables belong to another graph than the session")


def latest_checkpoint(checkpoint_dir: PathLike) -> str | None:
    """The path that was last saved in a folder, or None."""
    index = Path(checkpoint_dir, _INDEX)
    if not index.is_file():
        return None
    try:
        path = os.path.join(checkpoint_dir, json.loads(index.read_bytes())["latest"])
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{index} is damaged, or was not written by treefold") from None
    return path if _file(path).is_file() else None
