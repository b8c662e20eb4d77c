"""Tell docstrings, comments and error messages apart, by one line without case or punctuation.

One LSTM reads a word's characters and another reads the sentence's words, so there is no vocabulary
and no padding. The text is that of Python's standard library, and the model is tested on files that
it never saw. It trains in a session.
"""

import argparse
import ast
import random
import re
import sysconfig
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import treefold as td
import treefold.graph as tf

BATCH_SIZE = 64
KINDS = DOCSTRING, COMMENT, ERROR = range(3)
SHORTEST, LONGEST = 3, 12  # words in a sentence


def classifier(width: int = 64) -> td.Block:
    """From a sentence to a score for each kind."""

    def read(element: td.Block, name: str) -> td.Block:
        cell = td.ScopedLayer(tf.contrib.rnn.BasicLSTMCell(width), name)
        # An RNN gives (outputs, state), and an LSTM's state is (memory, last output).
        return td.Map(element) >> td.RNN(cell) >> td.GetItem(1) >> td.GetItem(1)

    embedding = td.Embedding(128, 16, initializer=tf.random_uniform_initializer(-1, 1))
    character = td.InputTransform(ord) >> td.Scalar("int32") >> embedding
    word = read(character, "characters")
    sentence = td.InputTransform(str.split) >> read(word, "words")
    return sentence >> td.FC(len(KINDS), activation=None)


def texts_of(source: bytes) -> Iterator[tuple[str, int]]:
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef() | ast.ClassDef() if text := ast.get_docstring(node):
                yield text, DOCSTRING
            case ast.Raise(exc=ast.Call(args=[message, *_])):
                yield ast.unparse(message).removeprefix("f'").removeprefix('f"'), ERROR
    for comment in re.findall(rb"(?m)(?:^ +# .*\n)+", source):
        yield comment.decode("latin-1"), COMMENT


def read_sentences(files: Sequence[Path]) -> dict[str, int]:
    """The kind of each distinct first line."""
    sentences = {}
    for file in files:
        for text, kind in texts_of(file.read_bytes()):
            words = re.findall("[a-z]+", text.partition("\n")[0].lower())
            if len(words) >= SHORTEST:
                sentences[" ".join(words[:LONGEST])] = kind
    return sentences


def main(argv: Sequence[str] | None = None) -> None:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    add, default = parser.add_argument, "default: %(default)s"
    add("--files", type=int, default=len(files), help=f"a fifth are held out; {default}")
    add("--epochs", type=int, default=3, help=default)
    add("--seed", type=int, default=0, help=default)
    args = parser.parse_args(argv)
    if args.files < 20 or args.epochs < 1:
        parser.error("--files must be at least 20 and --epochs at least 1")

    torch.set_num_threads(1)  # the steps are too small to gain from more
    rng = random.Random(args.seed)
    files = rng.sample(files, min(args.files, len(files)))
    seen, unseen = (
        read_sentences(files[len(files) // 5 :]),
        read_sentences(files[: len(files) // 5]),
    )
    training = list(seen.items())
    held_out = [(text, kind) for text, kind in unseen.items() if text not in seen]
    commonest = max(Counter(kind for _, kind in held_out).values()) / len(held_out)
    print(f"{len(training):,} sentences to train on, {len(held_out):,} others held out")
    print(f"always the commonest kind: accuracy {commonest:.1%}", flush=True)

    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(args.seed)
        compiler = td.Compiler.create((classifier(), td.Scalar("int64")))
        scores, kinds = compiler.output_tensors
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=kinds, logits=scores)
        train = tf.train.AdamOptimizer(0.01).minimize(tf.reduce_mean(losses))
        accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(scores, 1), kinds), tf.float32))
        session.run(tf.global_variables_initializer())

        test = compiler.build_feed_dict(held_out)
        for epoch in range(1, args.epochs + 1):
            rng.shuffle(training)
            for batch in td.group_by_batches(training, BATCH_SIZE):
                session.run(train, compiler.build_feed_dict(batch))
            print(f"epoch {epoch}: held-out accuracy {accuracy.eval(test):.1%}", flush=True)


if __name__ == "__main__":
    main()
