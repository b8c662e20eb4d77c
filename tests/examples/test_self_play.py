import itertools
import random
import re
from functools import reduce

import pytest
import self_play
import torch
from self_play import COLUMNS, ROWS, Board, Player

import treefold as td


@pytest.fixture(autouse=True)
def keep_threads(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


def test_the_board_follows_the_rules():
    def four_in_a_row(cells):
        lines = itertools.product(cells, [(0, 1), (1, 0), (1, 1), (1, -1)])
        return any(
            all((x + i * dx, y + i * dy) in cells for i in range(4)) for (x, y), (dx, dy) in lines
        )

    rng = random.Random(0)
    for _ in range(100):
        board, heights, mine, theirs = Board(), [0] * COLUMNS, set(), set()
        while moves := board.moves():
            assert moves == [column for column in range(COLUMNS) if heights[column] < ROWS]
            move = rng.choice(moves)
            board, mine, theirs = board.after(move), theirs, mine | {(move, heights[move])}
            heights[move] += 1
            assert board.lost() == four_in_a_row(theirs)
        assert board.lost() or min(heights) == ROWS


@pytest.mark.parametrize("moves", [[3, 0, 3, 1, 3, 0], [3, 0, 3, 1, 3]], ids=["win", "block"])
@torch.no_grad()
def test_search_finds_the_forced_move(moves):
    policy = Player(simulations=200).search(reduce(Board.after, moves, Board()))
    assert policy[3] > 0.5


@torch.no_grad()
def test_games_share_batches_and_go_as_they_would_alone():
    player = Player(simulations=4)
    model = td.autobatch(player.self_play, max_examples=3)
    boards, _, outcomes = model(range(5))
    for game in range(5):
        alone = [(*board, outcome) for board, _, outcome in player.self_play(game)]
        columns = (x[game].tolist() for x in (*boards, outcomes))
        assert list(zip(*columns, strict=True)) == alone
    assert max(step.rows for step in td.explain(model, range(5)).steps) == 3


def test_a_short_run_wins_more_games(capsys):
    self_play.main(["--rounds", "3", "--games", "80", "--simulations", "8", "--held-out", "400"])
    untrained, *_, trained = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert trained > untrained + 10
