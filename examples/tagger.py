"""Tag each word of a sentence as its noun, verb and so on, with a model for one sentence.

The sentences come from a small grammar in which many words can be nouns or verbs ("the duck can
fish"), so a word's tag depends on its neighbours. There is no padding and no mask anywhere.
"""

import random
from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from common import fit, in_batches, start
from torch import Tensor, nn

import treefold as td

BATCH_SIZE = 32
EITHER = ["duck", "fish", "park", "watch", "train", "book", "light", "play", "saw", "bear"]
WORDS = {
    "noun": [*EITHER, "can", "cat"],
    "verb": [*EITHER, "see", "like"],
    "adjective": ["old", "light", "small"],
    "article": ["the", "a"],
    "preposition": ["in", "with", "like"],
    "auxiliary": ["can", "will"],
}
VOCABULARY = sorted({word for words in WORDS.values() for word in words})


def noun_phrase(rng: random.Random) -> list[str]:
    tags = ["article"] * (rng.random() < 0.7) + ["adjective"] * rng.choice([0, 0, 1, 2]) + ["noun"]
    return [*tags, "preposition", *noun_phrase(rng)] if rng.random() < 0.35 else tags


def generate(rng: random.Random) -> tuple[Tensor, Tensor]:
    """A sentence's words and their tags, as numbers."""
    tags = [*noun_phrase(rng), *["auxiliary"] * (rng.random() < 0.3), "verb", *noun_phrase(rng)]
    words = [VOCABULARY.index(rng.choice(WORDS[tag])) for tag in tags]
    return torch.tensor(words), torch.tensor(list(map(list(WORDS).index, tags)))


class Tagger(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Embedding(len(VOCABULARY), width)
        self.lstm = nn.LSTM(width, width, bidirectional=True)
        self.head = nn.Linear(2 * width, len(WORDS))

    def forward(self, words: Tensor) -> Tensor:
        """From `[n]` words to `[n, tags]` scores. `td.ragged` says that n varies."""
        states, _ = self.lstm(self.embed(words))
        scores: Tensor = td.ragged(self.head(states))
        return scores


def main(argv: Sequence[str] | None = None) -> None:
    args = start(
        __doc__, argv, train=(9600, "sentences to train on"), held_out=(500, "sentences to test on")
    )
    rng = random.Random(args.seed)
    train, held_out = ([generate(rng) for _ in range(n)] for n in (args.train, args.held_out))
    words, tags = zip(*held_out, strict=True)
    pairs = Counter(zip(torch.cat(words).tolist(), torch.cat(tags).tolist(), strict=True))
    best = {word: count for (word, _), count in reversed(pairs.most_common())}
    print(f"each word's most common tag: accuracy {sum(best.values()) / pairs.total():.1%}")

    model = td.autobatch(Tagger())

    def loss(batch: list[tuple[Tensor, Tensor]]) -> Tensor:
        words, tags = zip(*batch, strict=True)
        return F.cross_entropy(model(words).values, torch.cat(tags))

    batches = in_batches(train, BATCH_SIZE)
    for step in fit(model, loss, batches, len(batches), 0.01, report_every=100):
        with torch.no_grad():
            right = model(words).values.argmax(1) == torch.cat(tags)
        print(f"step {step}: accuracy {right.float().mean():.1%}")


if __name__ == "__main__":
    main()
