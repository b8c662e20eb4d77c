"""Train a generator of token sequences against a discriminator, by policy gradient.

The method is SeqGAN (Yu et al., 2017), written with TensorFlow 1's API. The real data comes from
an oracle, a fixed random LSTM, so a sample's quality can be measured exactly: it is the oracle's
loss on it, in nats per token. That score rewards likely samples, and not varied ones, so the share
of distinct samples is printed beside it.

Pre-training is short by default, which leaves the discriminator faults to find. After some hundreds
of steps it does little better than chance, and adversarial training no longer lowers the score.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import treefold.graph as tf

BATCH_SIZE = 64
WORDS, LENGTH, WIDTH = 20, 10, 32
ROLL_OUTS, SPANS = 2, (1, 2, 3, 4)
SCORED = 2000  # samples behind each printed score


class Generator:
    """An LSTM language model. The oracle is one too. Sequences are int32[length, batch]."""

    def __init__(
        self, name: str, words: int = WORDS, length: int = LENGTH, initializer: Any = None
    ) -> None:
        self.length, self.cell = length, tf.contrib.rnn.BasicLSTMCell(WIDTH)
        self.start = words  # a row of its own, which is never sampled
        with tf.variable_scope(name, initializer=initializer):
            self.embedding = tf.get_variable("embedding", [words + 1, WIDTH])
            # A cell makes its variables at its first call, so make that call in the model's scope.
            self.cell(tf.zeros([1, WIDTH]), self.cell.zero_state(1, tf.float32))
            self.weights = tf.get_variable("weights", [WIDTH, words])
            self.biases = tf.get_variable("biases", [words], initializer=tf.zeros_initializer())
        self.variables = tf.trainable_variables(f"{name}/")

    def losses(self, tokens: tf.Tensor) -> tf.Tensor:
        """Each token's negative log-probability, given those before it."""
        starts = tf.fill([1, tf.shape(tokens)[1]], self.start)
        inputs = tf.nn.embedding_lookup(self.embedding, tf.concat([starts, tokens[:-1]], 0))
        outputs, _ = tf.nn.dynamic_rnn(self.cell, inputs, dtype=tf.float32, time_major=True)
        logits = tf.nn.xw_plus_b(tf.reshape(outputs, [-1, WIDTH]), self.weights, self.biases)
        labels = tf.reshape(tokens, [-1])
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
        return tf.reshape(losses, [self.length, -1])

    def policy_loss(self, tokens: tf.Tensor, rewards: tf.Tensor) -> tf.Tensor:
        """Descending this makes each token more likely in proportion to its reward."""
        return tf.reduce_mean(self.losses(tokens) * tf.stop_gradient(rewards))

    def complete(self, prefixes: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
        """Keep the first `kept[i]` tokens of sequence i, and sample the rest."""
        given = tf.TensorArray(tf.int32, self.length).unstack(prefixes)

        def step(t: tf.Tensor, token: tf.Tensor, state: Any, tokens: tf.TensorArray) -> Any:
            output, state = self.cell(tf.nn.embedding_lookup(self.embedding, token), state)
            logits = tf.nn.xw_plus_b(output, self.weights, self.biases)
            drawn = tf.multinomial(logits, 1, output_dtype=tf.int32)[:, 0]
            token = tf.where(t < kept, given.read(t), drawn)
            return t + 1, token, state, tokens.write(t, token)

        state = self.cell.zero_state(tf.size(kept), tf.float32)
        first = 0, tf.fill(tf.shape(kept), self.start), state, tf.TensorArray(tf.int32, self.length)
        return tf.while_loop(lambda t, *_: t < self.length, step, first)[-1].stack()

    def sample(self, count: int) -> tf.Tensor:
        return self.complete(tf.zeros([self.length, count], tf.int32), tf.zeros([count], tf.int32))


class Discriminator:
    """Tells the oracle's sequences from the generator's, by convolutions and a highway layer."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.logits(tf.zeros([LENGTH, 1], tf.int32))  # which makes the variables
        self.variables = tf.trainable_variables(f"{name}/")

    def logits(self, tokens: tf.Tensor) -> tf.Tensor:
        """The log-odds that each sequence is real."""
        with tf.variable_scope(self.name, reuse=tf.AUTO_REUSE):
            table = tf.get_variable("embedding", [WORDS, WIDTH])
            picture = tf.expand_dims(tf.nn.embedding_lookup(table, tf.transpose(tokens)), 2)
            peaks = []
            for span in SPANS:
                found = tf.layers.conv2d(picture, WIDTH, [span, 1], name=f"span_{span}")
                peaks.append(tf.nn.max_pool(found, [1, LENGTH - span + 1, 1, 1], 1, "VALID"))
            x, size = tf.nn.relu(tf.layers.flatten(tf.concat(peaks, 3))), len(SPANS) * WIDTH
            gate = tf.sigmoid(tf.layers.dense(x, size, name="gate") - 2)
            x = gate * tf.layers.dense(x, size, tf.nn.relu, name="change") + (1 - gate) * x
            return tf.layers.dense(x, 1, name="score")[:, 0]

    def loss(self, real: tf.Tensor, fake: tf.Tensor) -> tf.Tensor:
        labels = tf.to_float(tf.concat([tf.ones_like(real[0]), tf.zeros_like(fake[0])], 0))
        logits = self.logits(tf.concat([real, fake], 1))
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits))


def roll_out(
    generator: Generator, score: Callable[[tf.Tensor], tf.Tensor], tokens: tf.Tensor
) -> tf.Tensor:
    """Each token's reward: the mean score of some completions of the sequence up to and with it.

    Only whole sequences can be scored. The completions of all the prefixes make one batch.
    """
    length, count = tokens.shape.as_list()
    kept = tf.reshape(tf.tile(tf.range(1, length + 1)[:, None], [1, ROLL_OUTS * count]), [-1])
    completed = generator.complete(tf.tile(tokens, [1, length * ROLL_OUTS]), kept)
    return tf.reduce_mean(tf.reshape(score(completed), [length, ROLL_OUTS, count]), 1)


def minimize(loss: tf.Tensor, model: Generator | Discriminator, rate: float) -> tf.Operation:
    return tf.train.AdamOptimizer(rate).minimize(loss, var_list=model.variables)


def train(examples: int, pretraining: int, rounds: int, seed: int) -> None:
    began = time.perf_counter()
    tf.set_random_seed(seed)
    # Large weights give the oracle strong habits. With small ones it would be nearly uniform.
    oracle = Generator("oracle", initializer=tf.truncated_normal_initializer(stddev=1.0))
    generator, discriminator = Generator("generator"), Discriminator("discriminator")

    corpus = tf.Variable(oracle.sample(examples), trainable=False)
    real = tf.gather(corpus, tf.random_uniform([BATCH_SIZE], 0, examples, tf.int32), axis=1)
    fake = generator.sample(BATCH_SIZE)
    imitate = minimize(tf.reduce_mean(generator.losses(real)), generator, 0.01)
    discriminate = minimize(discriminator.loss(real, fake), discriminator, 0.005)

    rewards = roll_out(generator, lambda tokens: tf.sigmoid(discriminator.logits(tokens)), fake)
    # Rewards are all positive. Without a baseline, that would drown their differences in noise.
    rewards -= tf.reduce_mean(rewards, 1, keepdims=True)
    reinforce = minimize(generator.policy_loss(fake, rewards), generator, 0.003)

    samples = generator.sample(SCORED)
    score = tf.reduce_mean(oracle.losses(samples))

    with tf.Session() as session:

        def report(stage: str) -> None:
            loss, tokens = session.run([score, samples])
            distinct = np.unique(tokens, axis=1).shape[1] / SCORED
            seconds = time.perf_counter() - began
            print(
                f"{stage}: oracle loss {loss:.3f}, {distinct:.0%} distinct at {seconds:.0f} s",
                flush=True,
            )

        # The corpus is drawn from the oracle, whose weights have to be there first.
        session.run(tf.variables_initializer([x for x in tf.global_variables() if x is not corpus]))
        session.run(corpus.initializer)
        print(f"real data: oracle loss {session.run(tf.reduce_mean(oracle.losses(corpus))):.3f}")
        report("untrained")
        for step in range(1, pretraining + 1):
            session.run(imitate)
            if step % 10 == 0 or step == pretraining:
                report(f"maximum likelihood, step {step}")
        for _ in range(5 * pretraining):
            session.run(discriminate)
        for step in range(1, rounds + 1):
            session.run(reinforce)
            for _ in range(2):
                session.run(discriminate)
            if step % 50 == 0 or step == rounds:
                report(f"adversarial, round {step}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, default = parser.add_argument, "default: %(default)s"
    add("--train", type=int, default=10_000, help=f"sequences drawn from the oracle; {default}")
    add("--pretrain", type=int, default=30, help=f"steps of maximum likelihood; {default}")
    add("--rounds", type=int, default=300, help=f"of adversarial training; {default}")
    add("--seed", type=int, default=0, help=default)
    args = parser.parse_args(argv)
    if args.train < 1 or min(args.pretrain, args.rounds) < 0:
        parser.error("--train must be at least 1, and --pretrain and --rounds at least 0")

    torch.set_num_threads(1)  # the steps are too small to gain from more
    with tf.Graph().as_default():
        train(args.train, args.pretrain, args.rounds, args.seed)


if __name__ == "__main__":
    main()
