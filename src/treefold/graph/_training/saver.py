"""Checkpoints: `<path>.safetensors`, and a file `checkpoint` beside it that lists those kept."""

import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from treefold._files import format_of, load_tensors, save_tensors, version_of, write_atomically
from treefold.graph._core.build import untuned
from treefold.graph._core.dims import show
from treefold.graph._core.tensor import Operand
from treefold.graph._state.scopes import FormerScopes
from treefold.graph._state.session import Session
from treefold.graph._state.variables import Variable, global_variables
from treefold.graph._training.bundles import bundles_in, index_of, listed_in, load_bundle
from treefold.graph.errors import InvalidArgumentError, NotFoundError

_FORMAT, _VERSION, _INDEX = "treefold checkpoint", 3, "checkpoint"
PathLike = str | os.PathLike[str]


def _file(save_path: PathLike) -> Path:
    return Path(f"{os.fspath(save_path)}.safetensors")


class Saver:
    """Saves and restores variables by name.

    A checkpoint is the file `<path>.safetensors`. A file `checkpoint` beside it lists those kept.
    With the extra `scripts`, it also restores TensorFlow's own checkpoints, and never deletes them.

    Args:
        var_list: A list of variables, or a dict from saved names; by default the global ones.
        max_to_keep: How many of its newest checkpoints to keep. None or 0 keeps all.
        keep_checkpoint_every_n_hours: Spare one checkpoint from deletion for each such period.

    Attributes:
        last_checkpoints: The paths of the checkpoints that count for `max_to_keep`, oldest first.

    Raises:
        ValueError: There are no variables.
        TypeError: `var_list` holds something other than a variable.

    Examples:
        >>> w, saver = tf.Variable(1.0), tf.train.Saver()
        >>> sess.run(w.initializer)
        >>> path, _ = saver.save(sess, "model", global_step=7), sess.run(w.assign(2.0))
        >>> saver.restore(sess, path)
        >>> path, float(sess.run(w))
        ('model-7', 1.0)
    """

    @untuned
    def __init__(
        self,
        var_list: Iterable[Variable] | Mapping[str, Variable] | None = None,
        *,
        max_to_keep: int | None = 5,
        keep_checkpoint_every_n_hours: float = 10_000.0,
        name: str | None = None,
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
        self._interval = 3600 * keep_checkpoint_every_n_hours
        self._next_for_good = time.time() + self._interval
        self.last_checkpoints: list[str] = []

    def recover_last_checkpoints(self, checkpoint_paths: Iterable[str]) -> None:
        """Count these checkpoints as its own, so that the oldest are deleted in their turn.

        Args:
            checkpoint_paths: The paths, oldest first. Only those that treefold wrote are counted.
        """
        self.last_checkpoints = [x for x in checkpoint_paths if _file(x).is_file()]

    @untuned
    def save(self, sess: Session, save_path: PathLike, global_step: Any = None) -> str:
        """Write a checkpoint, and delete its oldest beyond `max_to_keep`.

        Args:
            sess: The session that holds the values.
            save_path: The path, without a suffix. Missing folders are made.
            global_step: A number, tensor or variable to add to the path.

        Returns:
            The checkpoint's path: `save_path`, with `-<step>` if one is given.

        Raises:
            ValueError: The session is of another graph than the variables.
        """
        path = os.fspath(save_path)
        step = sess.run(global_step) if isinstance(global_step, Operand) else global_step
        path += "" if step is None else f"-{int(step)}"
        self._require_graph(sess)
        run, file = sess._start(), _file(path).absolute()
        values = {name: run.read(variable) for name, variable in self._variables.items()}
        file.parent.mkdir(parents=True, exist_ok=True)
        save_tensors(file, values, _FORMAT, _VERSION)
        kept = [x for x in self.last_checkpoints if _file(x).absolute() != file] + [path]
        cut = -(self._max_to_keep or len(kept))
        dropped, self.last_checkpoints = kept[:cut], kept[cut:]
        files = [os.path.relpath(_file(x), file.parent) for x in self.last_checkpoints]
        names = [x.removesuffix(".safetensors") for x in files]
        index = {"version": _VERSION, "latest": names[-1], "kept": names}
        write_atomically(file.with_name(_INDEX), json.dumps(index).encode())
        for old in filter(Path.is_file, map(_file, dropped)):
            if old.stat().st_mtime > self._next_for_good:
                self._next_for_good += self._interval
            else:
                old.unlink()
        return path

    def restore(self, sess: Session, save_path: PathLike | None) -> None:
        """Set all the variables, or if that fails, none. They need no initialising first.

        Args:
            sess: The session to set them in.
            save_path: A path from `save` or `latest_checkpoint`.

        Raises:
            ValueError: The checkpoint is missing or damaged, or the session is of another graph.
            tf.errors.NotFoundError: The checkpoint lacks a variable.
            tf.errors.InvalidArgumentError: A saved value has another shape or dtype.
        """
        if save_path is None or not checkpoint_exists(save_path):
            advice = ". Leave out the suffix; TensorFlow's old one-file format cannot be read."
            is_file = save_path is not None and os.path.isfile(save_path)
            raise ValueError(f"there is no checkpoint at {save_path!r}{advice * is_file}")
        self._require_graph(sess)
        run, version = sess._start(), _VERSION
        if (file := _file(save_path)).is_file():
            saved, version = load_tensors(file, _FORMAT, _VERSION), version_of(file)
        else:
            saved = load_bundle(os.fspath(save_path), self._variables)
        for name, variable in self._variables.items():
            convert = None
            if version < 3 and name == variable.op.name:
                if version == 1 and variable._former:
                    name, convert = variable._former
                own = variable._about or variable.op.name
                name = name.replace(own, sess.graph._extra(FormerScopes).name_for(own), 1)
            if (value := saved.get(name)) is None:
                raise NotFoundError(f"checkpoint {save_path} has no variable {name!r}")
            value = convert(value) if convert else value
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


class CheckpointState(NamedTuple):
    """The path of a folder's latest checkpoint, and the paths of all that are kept."""

    model_checkpoint_path: str
    all_model_checkpoint_paths: list[str]


def checkpoint_exists(checkpoint_prefix: PathLike) -> bool:
    """Tell whether there is a checkpoint at a path.

    Args:
        checkpoint_prefix: The path as `Saver.save` returns it, without a suffix.

    Returns:
        Whether its file exists, or the `.index` file of one that TensorFlow wrote.

    Examples:
        >>> sess.run(tf.Variable(1.0).initializer)
        >>> path = tf.train.Saver().save(sess, "model")
        >>> tf.train.checkpoint_exists(path), tf.train.checkpoint_exists("other")
        (True, False)
    """
    return _file(checkpoint_prefix).is_file() or index_of(os.fspath(checkpoint_prefix)).is_file()


def get_checkpoint_state(checkpoint_dir: PathLike) -> CheckpointState | None:
    """Find the paths of the latest checkpoint in a folder and of all that are kept.

    If the latest is gone, or the file `checkpoint` that lists it, the newest that remains takes its
    place.

    Args:
        checkpoint_dir: The folder.

    Returns:
        A named pair of `model_checkpoint_path` and `all_model_checkpoint_paths`, or None if the
            folder has no checkpoint.

    Raises:
        ValueError: The folder's file `checkpoint` is damaged.

    Examples:
        >>> sess.run(tf.Variable(1.0).initializer)
        >>> saver = tf.train.Saver(max_to_keep=2)
        >>> paths = [saver.save(sess, "run/model", step) for step in range(3)]
        >>> tf.train.get_checkpoint_state("run").all_model_checkpoint_paths
        ['run/model-1', 'run/model-2']
    """
    listed = _listed(checkpoint_dir)
    if kept := list(filter(checkpoint_exists, listed)):
        return CheckpointState(kept[-1], kept)
    # One that is not listed may have been spared for good, so no saver must take it for its own.
    files = [x for x in Path(checkpoint_dir).glob("*.safetensors") if format_of(x) == _FORMAT]
    files += bundles_in(Path(checkpoint_dir))
    if not files:
        return None
    newest = max(files, key=lambda x: (x.stat().st_mtime_ns, len(x.name), x.name))
    name = newest.name.rpartition(".")[0]
    return CheckpointState(os.path.join(checkpoint_dir, name), [])


def _located(folder: PathLike, name: str) -> str:
    """Find a listed checkpoint. TensorFlow lists absolute paths, whose folder may have moved."""
    path, listed = os.path.join(folder, name), PureWindowsPath(name)  # which takes either slash
    is_moved = listed.anchor and not checkpoint_exists(path)
    return os.path.join(folder, listed.name) if is_moved else path


def _listed(folder: PathLike) -> list[str]:
    """Return the paths that a folder's file `checkpoint` lists, oldest first."""
    if not (index := Path(folder, _INDEX)).is_file():
        return []
    try:
        if not (names := listed_in(state := index.read_bytes())):
            found = json.loads(state)
            names = [*found.get("kept", []), found["latest"]]
        *kept, latest = names
        return [_located(folder, x) for x in (*(x for x in kept if x != latest), latest)]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{index} is damaged, or is no list of checkpoints") from None


def latest_checkpoint(checkpoint_dir: PathLike) -> str | None:
    """Find the checkpoint that was last saved in a folder, of those that remain.

    Args:
        checkpoint_dir: The folder.

    Returns:
        Its path, or None if there is none.

    Raises:
        ValueError: The folder's file `checkpoint` is damaged.

    Examples:
        >>> sess.run(tf.Variable(1.0).initializer)
        >>> path = tf.train.Saver().save(sess, "run/model", 7)
        >>> tf.train.latest_checkpoint("run"), tf.train.latest_checkpoint("other")
        ('run/model-7', None)
    """
    state = get_checkpoint_state(checkpoint_dir)
    return state.model_checkpoint_path if state else None
