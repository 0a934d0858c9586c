"""The multi-agent transformer (Wen et al. 2022): covey train navigation --algo examples/mat.py:MAT"""

from dataclasses import dataclass

import torch
from torch import nn

import covey

UNITS = 32


class Encoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(space.shape[0], UNITS), nn.GELU())
        self.block = nn.TransformerEncoderLayer(UNITS, 1, UNITS, 0.0, "gelu", batch_first=True)

    def forward(self, obs, alive):  # Each agent attends to the living.
        return self.block(self.embed(obs), src_key_padding_mask=-1e9 * ~alive)


class Decoder(nn.Module):
    def __init__(self, features, action_features):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(action_features, features), nn.GELU(), nn.LayerNorm(features))
        self.actions, self.cross = (nn.MultiheadAttention(features, 1, batch_first=True) for _ in range(2))
        self.mlp = nn.Sequential(nn.Linear(features, features), nn.GELU(), nn.Linear(features, features))
        self.norms = nn.ModuleList(nn.LayerNorm(features) for _ in range(3))

    def forward(self, features, previous, alive):  # Each agent's features attend to the actions before its own.
        order, x = torch.arange(alive.shape[1], device=alive.device), self.embed(previous)
        causal = {"attn_mask": order[:, None] < order, "need_weights": False}
        x = self.norms[0](x + self.actions(x, x, x, **causal)[0])
        x = self.norms[1](features + self.cross(features, x, x, **causal)[0])
        return self.norms[2](x + self.mlp(x))


class Value(nn.Module):
    def __init__(self, actor):
        super().__init__()
        self.features = actor.features  # The value loss trains the actor's encoder too.
        self.head = nn.Sequential(nn.Linear(UNITS, UNITS), nn.GELU(), nn.LayerNorm(UNITS), nn.Linear(UNITS, 1))

    def forward(self, batch):  # The team's value is the mean of its agents'.
        return (self.head(self.features(batch))[..., 0] * batch.alive).mean(1, keepdim=True).expand_as(batch.alive)


@dataclass(frozen=True, kw_only=True)
class MAT(covey.MAPPO):
    lr: float = 2e-3

    def actor(self, task):
        return covey.nn.AutoregressiveActor(task, Decoder, team_encoder=Encoder, hidden=())

    def build(self, nets):
        super().build(nets)
        nets.critic = Value(nets.actor)
