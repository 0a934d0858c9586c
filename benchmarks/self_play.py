"""Self-play against a pool: python benchmarks/self_play.py [SEED ...]

PPO learns PettingZoo's connect four with `self_play="pool"`. Its highest rated snapshot then plays a script that wins
if it can, else blocks, else plays at random. Training and rating never meet that script. A score is wins less losses,
as a share of 1,000 games, with half of them from each seat.
"""

import sys

import torch
from common import SEEDS, Table, describe_machine, finish, timed_training

import covey

GAME, STEPS = "pettingzoo:classic/connect_four-v3", 3_000_000
_LINES = torch.stack([torch.eye(4), torch.eye(4).flip(1), *torch.eye(4)[..., None].expand(4, 4, 4)[:1]])
_LINES = torch.cat([_LINES, _LINES[2:].mT])[:, None]  # [direction, 1, 4, 4]


def completes_four(own, landing):
    """Bool [game, column], from a player's pieces [game, 6, 7] and the cell that each column would fill."""
    boards = (own[:, None] + landing[:, None] * torch.eye(7)[:, None]).flatten(0, 1)[:, None]
    counts = torch.nn.functional.conv2d(boards, _LINES, padding=3)
    return (counts.flatten(1).amax(1) == 4).view(-1, 7)


def win_or_block(frame):
    mine, theirs = frame.obs.flatten(0, 1).float().unbind(-1)
    empty = 1 - mine - theirs
    landing = empty * (1 - torch.cat([empty[:, 1:], torch.zeros_like(empty[:, :1])], 1))
    score = 4 * completes_four(mine, landing) + 2 * completes_four(theirs, landing) + torch.rand(len(mine), 7)
    return score.where(frame.mask.flatten(0, 1), -1.0).argmax(1).view_as(frame.acting)


if __name__ == "__main__":
    describe_machine("pettingzoo")
    table = Table("seed", "seconds", "rating", "against random", "against the script")
    for seed in map(int, sys.argv[1:] or SEEDS):
        rows = []
        log = [lambda row, _, rows=rows: rows.append(row)]
        policy, seconds = timed_training(GAME, self_play="pool", steps=STEPS, seed=seed, callbacks=log)
        torch.manual_seed(seed)
        easy, hard = (
            covey.evaluate(policy, opponent=each, deterministic=True, episodes=1000).return_mean
            for each in ("random", win_or_block)
        )
        table.row(seed, seconds, f"{rows[-1]['eval/best_rating']:.0f}", f"{easy:+.2f}", f"{hard:+.2f}", ok=hard >= 0.3)
    finish()
