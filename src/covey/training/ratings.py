"""Elo ratings: a Bradley-Terry fit to all the games at once, so that their order does not matter."""

import math

import numpy as np

_ELO = 400 / math.log(10)  # points for each unit of log-odds
_RESAMPLES = 400


def elo(wins: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """``[player]``, with a mean of 0. Both are ``[player, opponent]`` counts, in which all are connected by games.

    A draw is half a win. Each pair that met gets one more, which keeps the rating of an unbeaten player finite.
    """
    met = wins + wins.T + draws > 0
    return _fit(wins + (draws + met) / 2)


def intervals(wins: np.ndarray, draws: np.ndarray, seed: int) -> np.ndarray:
    """``[player, 2]``: 95% intervals for `elo`, by a Bayesian bootstrap of each pair's games."""
    generator, met = np.random.default_rng(seed), wins + wins.T + draws > 0
    fits = []
    for _ in range(_RESAMPLES):
        drawn = np.triu(generator.gamma(draws))
        points = generator.gamma(wins + met / 2) + (drawn + drawn.T) / 2
        share = np.divide(points, points + points.T, out=np.zeros_like(points), where=met)
        fits.append(_fit(share * (wins + wins.T + draws + 1)))
    return np.quantile(fits, [0.025, 0.975], axis=0).T


def _fit(points: np.ndarray) -> np.ndarray:
    import choix  # It imports SciPy, which takes half a second.

    return np.asarray(_ELO * choix.ilsr_pairwise_dense(points, max_iter=10_000, tol=1e-6))
