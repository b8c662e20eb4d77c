"""Learn Connect Four on a small board by self-play with Monte Carlo tree search.

The method is after AlphaZero (Silver et al., 2018). The search is written for one game, and asks
the network about one position at a time. Reading the answer pauses that game, so hundreds of games
share each batch. The test is against a random player, whom the network never meets in training.
"""

import math
import random
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from common import start
from torch import Tensor, nn

import treefold as td

COLUMNS, ROWS = 6, 5
STRIDE = ROWS + 1  # an empty bit above each column keeps lines from wrapping around
GAMES_AT_ONCE, BATCH_SIZE = 200, 128


class Board(NamedTuple):
    """The stones of the player to move and of the other, with a bit for each cell."""

    mine: int = 0
    theirs: int = 0

    def moves(self) -> list[int]:
        """The columns with room, or none if the game is over."""
        top = (self.mine | self.theirs) >> ROWS - 1
        return [] if self.lost() else [c for c in range(COLUMNS) if not top >> c * STRIDE & 1]

    def after(self, column: int) -> "Board":
        stones = self.mine | self.theirs
        stone = (stones + (1 << column * STRIDE)) & ~stones  # the carry stops at the first gap
        return Board(self.theirs, self.mine | stone)

    def lost(self) -> bool:
        steps = 1, STRIDE - 1, STRIDE, STRIDE + 1  # up, along both diagonals, and across
        return any((pairs := self.theirs & self.theirs >> s) & pairs >> 2 * s for s in steps)


class Network(nn.Sequential):
    """Gives boards a score for each column, and a value from -1 to 1 for the player to move."""

    def __init__(self, width: int = 128) -> None:
        hidden = nn.Linear(2 * COLUMNS * STRIDE, width), nn.ReLU(), nn.Linear(width, width)
        super().__init__(*hidden, nn.ReLU(), nn.Linear(width, COLUMNS + 1))

    def forward(self, board: Board) -> tuple[Tensor, Tensor]:
        cells = torch.stack(board, dim=1)[..., None] >> torch.arange(COLUMNS * STRIDE) & 1
        output = super().forward(cells.flatten(1).float())
        return output[:, :-1], output[:, -1].tanh()


class Node:
    """A position in the search, and the sum of the values found for the player to move there."""

    def __init__(self, prior: float = 1) -> None:
        self.prior, self.visits, self.total = prior, 0, 0.0
        self.children: dict[int, Node] = {}

    def promise(self, move: int) -> float:
        child = self.children[move]
        return (2 * child.prior * math.sqrt(self.visits) - child.total) / (1 + child.visits)


class Player(nn.Module):
    def __init__(self, simulations: int = 24) -> None:
        super().__init__()
        self.network, self.simulations = td.batched(Network()), simulations

    def simulate(self, node: Node, board: Board) -> float:
        """Follow the most promising moves to a new position, and pass its value back up."""
        if node.children:
            move = max(node.children, key=node.promise)
            value = -self.simulate(node.children[move], board.after(move))
        elif moves := board.moves():
            # The game pauses here, until all the others have a question for the network too.
            scores, value = (x.tolist() for x in self.network(board))
            odds = {move: math.exp(scores[move]) for move in moves}
            node.children = {move: Node(odds[move] / sum(odds.values())) for move in moves}
        else:
            value = -float(board.lost())
        node.visits += 1
        node.total += value
        return value

    def search(self, board: Board) -> list[float]:
        """The share of the simulations that went to each column."""
        root = Node()
        for _ in range(1 + self.simulations):  # the first only finds the root's children
            self.simulate(root, board)
        visits = {move: child.visits for move, child in root.children.items()}
        return [visits.get(column, 0) / self.simulations for column in range(COLUMNS)]

    def self_play(self, seed: int) -> list[tuple[Board, Tensor, float]]:
        """Each position of one game, the search's policy there, and how it ended for the mover."""
        rng, board, history = random.Random(seed), Board(), []
        while board.moves():
            policy = self.search(board)
            history.append((board, torch.tensor(policy)))
            board = board.after(rng.choices(range(COLUMNS), policy)[0])
        won = float(board.lost())  # by whoever moved last
        return [(*turn, won * (-1) ** i) for i, turn in enumerate(reversed(history))]

    def beats_random(self, seed: int) -> bool:
        """Play one game without search, which would win most games even with no training."""
        rng, board, my_turn = random.Random(seed), Board(), seed % 2 == 0
        while moves := board.moves():
            if my_turn:
                move = max(moves, key=self.network(board)[0].tolist().__getitem__)
            else:
                move = rng.choice(moves)
            board, my_turn = board.after(move), not my_turn
        return board.lost() and not my_turn


def main(argv: Sequence[str] | None = None) -> None:
    args = start(
        __doc__,
        argv,
        rounds=(6, "rounds of self-play and training"),
        games=(300, "games of self-play in a round"),
        simulations=(24, "simulations for each move"),
        held_out=(1000, "games against a random player"),
    )
    began = time.perf_counter()
    player = Player(args.simulations)
    # As one game ends the next begins, so the batches stay full.
    self_play = td.autobatch(player.self_play, max_examples=GAMES_AT_ONCE)
    beats_random = td.autobatch(player.beats_random, max_examples=GAMES_AT_ONCE)

    def report(label: str) -> None:
        with torch.no_grad():
            wins = beats_random(range(args.held_out)).float().mean()
        seconds = time.perf_counter() - began
        print(f"{label}: wins {wins:.1%} against a random player at {seconds:.0f} s", flush=True)

    report("untrained")
    optimizer = torch.optim.Adam(player.parameters(), lr=0.003)
    for done in range(1, args.rounds + 1):
        with torch.no_grad():  # which lets treefold forget the calls that it has answered
            boards, policies, outcomes = self_play(torch.randint(2**62, [args.games]).tolist())
        for rows in torch.randint(len(outcomes.values), [args.games // 2, BATCH_SIZE]):
            scores, values = player.network.module(Board(*(x.values[rows] for x in boards)))
            loss = F.cross_entropy(scores, policies.values[rows])
            optimizer.zero_grad()
            (loss + F.mse_loss(values, outcomes.values[rows])).backward()
            optimizer.step()
        report(f"round {done}")


if __name__ == "__main__":
    main()
