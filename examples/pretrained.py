"""Find each text's nearest neighbour, with a Hugging Face model that sees one text at a time.

The model is not changed, and gets what its tokenizer gives for one text. It needs the extra
`transformers`, and downloads about 90 MB the first time.
"""

import argparse
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoTokenizer, BatchEncoding

import treefold as td

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "The cat is asleep.",
    "Rain is expected all through the afternoon, so take an umbrella.",
    "A kitten has dozed off on the sofa by the window.",
    "Shares fell.",
    "It will be wet today.",
    "The stock market closed lower after a week of poor earnings reports.",
]


def embed(texts: Sequence[str], name: str = NAME) -> Tensor:
    """A unit vector for each text."""
    tokenizer, encoder = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)

    def one(inputs: BatchEncoding) -> Tensor:
        return F.normalize(encoder(**inputs).last_hidden_state[0].mean(0), dim=0)

    batch = [tokenizer(text, truncation=True, return_tensors="pt") for text in texts]
    with torch.no_grad():
        vectors: Tensor = td.autobatch(one)(batch)
    return vectors


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", default=TEXTS, help="two or more (default: a few)")
    parser.add_argument("--model", default=NAME, help="(default: %(default)s)")
    args = parser.parse_args(argv)
    if len(args.texts) < 2:
        parser.error("give at least two texts")
    vectors = embed(args.texts, args.model)
    scores, nearest = (vectors @ vectors.T).fill_diagonal_(-1).max(1)
    for text, score, other in zip(args.texts, scores, nearest, strict=True):
        print(f"{text}\n  {score:.2f}  {args.texts[other]}")


if __name__ == "__main__":
    main()
