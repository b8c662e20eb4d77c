"""Programs that decode, search or act, and so read values at every step, each for one example."""

import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from against_loop import Mode, Program
from field_parts import draw_sizes, mlp
from torch import nn


def hf_constrained() -> Program:
    """Run the beam search of transformers under a constraint, on at most 16 prompts a batch."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=24,
        n_positions=64,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=0,
        initializer_range=0.3,
    )
    net = GPT2LMHeadModel(config).eval()

    def allowed(_, ids):
        return [(int(ids[-1]) * k + k) % 24 for k in (2, 3, 5, 7)]

    def run(prompt):
        return net.generate(
            prompt[None],
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            max_new_tokens=5,
            num_beams=2,
            do_sample=False,
            prefix_allowed_tokens_fn=allowed,
        )[0]

    def draw(count):
        return [[torch.randint(2, 24, (n,)) for n in draw_sizes(2, 9, min(count, 16))]]

    return Program(run, draw, net, Mode.INFERS)


def rnnt() -> Program:
    """Decode greedily with a transducer, which writes up to three tokens for each frame."""
    encode, embed, predict, joint = net = nn.ModuleList(
        [nn.Linear(16, 128), nn.Embedding(12, 128), nn.LSTMCell(128, 128), nn.Linear(128, 12)]
    )
    with torch.no_grad():
        joint.bias[0] += 0.4  # so that blanks are common

    def advance(token, hidden, cell):
        return predict(embed(torch.tensor(token)), (hidden, cell))

    def best(encoded, frame, hidden):
        return joint((encoded[frame] + hidden).relu()).argmax()

    def run(frames):
        encoded, written = encode(frames), []
        hidden, cell = advance(0, torch.zeros(128), torch.zeros(128))
        for frame in range(len(encoded)):
            for _ in range(3):
                token = best(encoded, frame, hidden).item()
                if token == 0:
                    break
                written.append(token)
                hidden, cell = advance(token, hidden, cell)
        return torch.tensor(written, dtype=torch.long)

    def draw(count):
        return [[torch.randn(n, 16) for n in draw_sizes(8, 24, count)]]

    return Program(run, draw, net, Mode.INFERS)


class ScalarViterbi(nn.Module):
    """This tagger fills its table one cell at a time, and reads each back-pointer."""

    def __init__(self, words=5000, labels=11, width=100):
        super().__init__()
        self.words, self.labels = words, labels
        self.table = nn.Embedding(words, width)
        self.reader = nn.LSTM(width, width, bidirectional=True)
        self.emit = nn.Linear(2 * width, labels)
        self.moves = nn.Parameter(torch.randn(labels, labels))

    def forward(self, tokens):
        emissions = self.emit(self.reader(self.table(tokens))[0])
        best, trail = torch.zeros(self.labels), []
        for row in emissions:
            cells, came_from = [], []
            for label in range(self.labels):
                options = best + self.moves[label]
                source = options.argmax().item()
                came_from.append(source)
                cells.append(options[source].view(1))
            best = torch.cat(cells) + row
            trail.append(came_from)
        label = best.argmax().item()
        score, path = best[label], []
        for came_from in reversed(trail):
            path.append(label)
            label = came_from[label]
        return score + sum(path)

    def draw(self, count):
        return ([torch.randint(self.words, (random.randint(5, 25),)) for _ in range(count)],)


def viterbi() -> Program:
    """Tag sentences with a dynamic programme that is written in scalars."""
    module = ScalarViterbi()
    return Program(module, module.draw, module, Mode.INFERS)


def mcts() -> Program:
    """Search a tree with a learnt model of the world, keeping its statistics in NumPy."""
    dynamics, predict = net = nn.ModuleList([mlp(68, 128, 64), mlp(64, 128, 5)])

    def expand(state, action):
        state = dynamics(torch.cat([state, F.one_hot(torch.tensor(action), 4).to(state.dtype)]))
        state = (state - state.min()) / (state.max() - state.min())
        guess = predict(state)
        return state, guess[:4].softmax(0), guess[4].tanh()

    def leaf(state, prior):
        visits, worth = np.zeros(4), np.zeros(4)
        return {"state": state, "prior": prior, "visits": visits, "worth": worth, "children": {}}

    def run(state):
        root = leaf(state, np.full(4, 0.25))
        for _ in range(16):
            node, path = root, []
            while True:
                visits = node["visits"]
                bonus = node["prior"] * math.sqrt(visits.sum() + 1) / (1 + visits)
                action = int(np.argmax(node["worth"] / (visits + 1e-9) + bonus))
                path.append((node, action))
                if action not in node["children"]:
                    break
                node = node["children"][action]
            state, prior, value = expand(node["state"], action)
            node["children"][action] = leaf(state, prior.cpu().numpy())
            value = value.item()
            for node, action in path:
                node["visits"][action] += 1
                node["worth"][action] += value
        return torch.tensor(root["worth"])

    def draw(count):
        return [[torch.rand(64) for _ in range(count)]]

    return Program(run, draw, net, Mode.INFERS)


class Episode(nn.Module):
    """This plays one episode of a NumPy balancing task, and builds its loss step by step."""

    def __init__(self, width=128):
        super().__init__()
        self.trunk = nn.Linear(4, width)
        self.actor, self.critic = nn.Linear(width, 2), nn.Linear(width, 1)

    @staticmethod
    def advance(state, action):
        place, speed, lean, spin = state
        push = 0.2 if action else -0.2
        after = [place + speed / 50, speed + push, lean + spin / 50, spin + 0.3 * lean - 1.5 * push]
        return np.array(after, dtype=np.float32), abs(after[2]) > 0.21

    def forward(self, seed):
        chance = np.random.default_rng(seed)
        state, history = chance.uniform(-0.05, 0.05, 4).astype(np.float32), []
        for _ in range(200):
            hidden = self.trunk(torch.from_numpy(state).to(self.trunk.weight)).relu()
            policy = torch.distributions.Categorical(self.actor(hidden).softmax(-1))
            action = (policy.probs[0] < chance.random()).long()
            history.append((policy.log_prob(action), self.critic(hidden)))
            state, fell = self.advance(state, action.item())
            if fell:
                break
        gains = torch.tensor([(1 - 0.99**left) / 0.01 for left in range(len(history), 0, -1)])
        gains = (gains - gains.mean()) / (gains.std() + 1e-6)
        terms = []
        for (log_chance, guess), gain in zip(history, gains, strict=True):
            terms.append(log_chance * (guess.item() - gain))
            terms.append(F.huber_loss(guess, gain.view(1)))
        return torch.stack(terms).sum()

    def draw(self, count):
        return ([random.randrange(10**9) for _ in range(count)],)


def episode() -> Program:
    """Train an actor and a critic on episodes of different lengths."""
    module = Episode()
    return Program(module, module.draw, module, Mode.TRAINS)
