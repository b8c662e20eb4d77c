"""Read MNIST from its four gzipped IDX files. Nothing is downloaded."""

import gzip
import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treefold.graph._core.dtypes import DType, float32, uint8
from treefold.graph._core.graph import get_default_graph
from treefold.graph.errors import DataLossError, NotFoundError

__all__ = ["load_mnist", "read_data_sets"]
Array = NDArray[np.generic]


class DataSet:
    """Images with their labels, which are handed out in batches."""

    def __init__(self, images: Array, labels: Array, seed: int | None) -> None:
        self.images, self.labels, self.num_examples = images, labels, len(images)
        self._random = np.random.default_rng(seed)
        self._unread, self._epochs_begun = np.empty(0, int), 0

    @property
    def epochs_completed(self) -> int:
        """The number of times that a batch has gone past the last example."""
        return max(self._epochs_begun - 1, 0)

    def next_batch(
        self, batch_size: int, fake_data: bool = False, shuffle: bool = True
    ) -> tuple[Array, Array]:
        """Give the next images and labels. Each epoch has every example once."""
        if fake_data or not self.num_examples:
            raise ValueError("fake_data is left out" if fake_data else "this set has no examples")
        while len(self._unread) < batch_size:
            order = (self._random.permutation if shuffle else np.arange)(self.num_examples)
            self._unread = np.concatenate([self._unread, order])
            self._epochs_begun += 1
        rows, self._unread = np.split(self._unread, [batch_size])
        return self.images[rows], self.labels[rows]


class Datasets(NamedTuple):
    train: DataSet
    validation: DataSet
    test: DataSet


def _read(path: Path, rank: int) -> NDArray[np.uint8]:
    if not path.is_file():
        raise NotFoundError(f"{path} is missing. Put MNIST's four files there; none is downloaded.")
    try:
        data = gzip.decompress(path.read_bytes())
        magic, *sizes = struct.unpack_from(f">{rank + 1}I", data)
        if magic != 0x800 + rank:
            raise ValueError(f"it does not hold bytes with {rank} axes")
        return np.frombuffer(data, np.uint8, offset=4 * (rank + 1)).reshape(sizes)
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error, ValueError) as error:
        raise DataLossError(f"{path} is damaged, or is no gzipped IDX file: {error}") from None


def read_data_sets(
    train_dir: str | os.PathLike[str] = "MNIST-data",
    fake_data: bool = False,
    one_hot: bool = False,
    dtype: DType = float32,
    reshape: bool = True,
    validation_size: int = 5000,
    seed: int | None = None,
) -> Datasets:
    """Read MNIST from a folder with `train-images-idx3-ubyte.gz` and the three other files.

    Args:
        train_dir: The folder.
        fake_data: Must be false.
        one_hot: Give each label as ten numbers.
        dtype: `float32` for pixels from 0 to 1, or `uint8` for those in the files.
        reshape: Give each image as a vector, and not as `[height, width, 1]`.
        validation_size: How many of the first training images are set aside.
        seed: The seed of the shuffling; by default the graph's.

    Returns:
        The sets `train`, `validation` and `test`. Each has `images`, `labels`, `num_examples`,
            `epochs_completed` and `next_batch(batch_size, shuffle=True)`.

    Raises:
        tf.errors.NotFoundError: A file is missing.
        tf.errors.DataLossError: A file is damaged.

    Examples:
        >>> tf.contrib.learn.datasets.mnist.read_data_sets("data")  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        treefold.graph.errors.NotFoundError: data...train-images-idx3-ubyte.gz is missing...
    """

    def read(part: str) -> tuple[Array, Array]:
        images = _read(Path(train_dir, f"{part}-images-idx3-ubyte.gz"), 3)
        labels = _read(Path(train_dir, f"{part}-labels-idx1-ubyte.gz"), 1)
        if len(images) != len(labels):
            raise ValueError(
                f"{train_dir} has {len(images)} {part} images and {len(labels)} labels"
            )
        images = images.reshape(len(images), -1) if reshape else images[..., None]
        pixels = images * np.float32(1 / 255) if dtype == float32 else images.copy()
        return pixels, np.eye(10)[labels] if one_hot else labels.copy()

    if fake_data or dtype not in (float32, uint8):
        raise ValueError("fake_data is left out" if fake_data else "dtype must be float32 or uint8")
    (images, labels), cut = read("train"), validation_size
    if not 0 <= cut <= len(images):
        raise ValueError(f"validation_size must be from 0 to {len(images)}, not {cut}")
    parts = (images[cut:], labels[cut:]), (images[:cut], labels[:cut]), read("t10k")
    seed = get_default_graph()._seed if seed is None else seed
    return Datasets(*(DataSet(*part, seed) for part in parts))


load_mnist = read_data_sets
