"""Turn documents into rows of word ids."""

import os
import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from treefold._files import write_atomically
from treefold.graph.errors import DataLossError

__all__ = ["VocabularyProcessor"]
_WORD = re.compile(r"[A-Z]{2,}(?![a-z])|[A-Z][a-z]+(?=[A-Z])|['\w-]+")


def tokenizer(documents: Iterable[str]) -> Iterator[list[str]]:
    """Split each document into words, and a word in camel case into its parts."""
    return map(_WORD.findall, documents)


class CategoricalVocabulary:
    """Numbers words from 1. Scripts read its attributes, so they have TensorFlow's names."""

    def __init__(self) -> None:
        self._mapping, self._reverse_mapping, self._freeze = {"<UNK>": 0}, ["<UNK>"], False

    def __len__(self) -> int:
        return len(self._mapping)

    def get(self, category: str) -> int:
        """Give a word's id. A new word gets the next one, or 0 once the vocabulary is fitted."""
        if category not in self._mapping and not self._freeze:
            self._mapping[category] = len(self)
            self._reverse_mapping.append(category)
        return self._mapping.get(category, 0)

    def reverse(self, class_id: int) -> str:
        """Give the word with an id."""
        return self._reverse_mapping[class_id]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        is_tensorflows = module.startswith("tensorflow.contrib.learn.")
        return super().find_class(__name__ if is_tensorflows else module, name)


class VocabularyProcessor:
    """Maps documents to rows of word ids, with 0 for padding and for unknown words.

    Args:
        max_document_length: The length of each row. A longer document is cut.
        min_frequency: If positive, only more frequent words get ids, the most frequent first.
        vocabulary: Another processor's `vocabulary_`, to use in place of a new one.
        tokenizer_fn: Takes the documents, and gives the words of each.

    Examples:
        >>> processor = tf.contrib.learn.preprocessing.VocabularyProcessor(3).fit(["a b a"])
        >>> [x.tolist() for x in processor.transform(["b c"])], len(processor.vocabulary_)
        ([[2, 0, 0]], 3)
    """

    def __init__(
        self,
        max_document_length: int,
        min_frequency: int = 0,
        vocabulary: CategoricalVocabulary | None = None,
        tokenizer_fn: Callable[[Iterable[str]], Iterable[Iterable[str]]] | None = None,
    ) -> None:
        self.max_document_length, self.min_frequency = max_document_length, min_frequency
        self.vocabulary_ = vocabulary or CategoricalVocabulary()
        self._tokenizer = tokenizer_fn or tokenizer

    def fit(self, raw_documents: Iterable[str]) -> Self:
        """Give ids to the documents' words, unless the vocabulary has been fitted already."""
        counts = Counter(word for words in self._tokenizer(raw_documents) for word in words)
        frequent = (word for word, count in counts.items() if count > self.min_frequency)
        for word in (
            sorted(frequent, key=lambda x: (-counts[x], x)) if self.min_frequency > 0 else counts
        ):
            self.vocabulary_.get(word)
        self.vocabulary_._freeze = True
        return self

    def transform(self, raw_documents: Iterable[str]) -> Iterator[NDArray[np.int64]]:
        """Give a row of ids for each document."""
        for words in self._tokenizer(raw_documents):
            ids = [self.vocabulary_.get(word) for word in list(words)[: self.max_document_length]]
            yield np.array(ids + [0] * (self.max_document_length - len(ids)), np.int64)

    def fit_transform(self, raw_documents: Iterable[str]) -> Iterator[NDArray[np.int64]]:
        """Call `fit`, and then `transform`."""
        documents = list(raw_documents)  # an iterator could be read only once
        return self.fit(documents).transform(documents)

    def reverse(self, documents: Iterable[Iterable[int]]) -> Iterator[str]:
        """Give the words of each row of ids, joined by spaces."""
        return (" ".join(map(self.vocabulary_.reverse, ids)) for ids in documents)

    def save(self, filename: str | os.PathLike[str]) -> None:
        """Write it to a file, as a pickle."""
        write_atomically(Path(filename), pickle.dumps(self))

    @staticmethod
    def restore(filename: str | os.PathLike[str]) -> "VocabularyProcessor":
        """Read what `save` wrote, here or in TensorFlow. It is a pickle, so it must be trusted."""
        try:
            with open(filename, "rb") as file:
                processor: VocabularyProcessor = _Unpickler(file, encoding="utf-8").load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise DataLossError(f"{filename} is damaged, or is no vocabulary: {error}") from None
        return processor
