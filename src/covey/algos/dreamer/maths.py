"""Dreamer's formulas, as pure functions."""

import torch
from torch import Tensor

BINS = 255
_REACH = 20.0  # The bins are evenly spaced between the symlogs -20 and 20, which are -5e8 and 5e8.
_SPACING = 2 * _REACH / (BINS - 1)
UNIFORM_MIX = 0.01
FREE_NATS = 1.0


def symlog(x: Tensor) -> Tensor:
    return x.abs().log1p() * x.sign()


def symexp(x: Tensor) -> Tensor:
    return x.abs().expm1() * x.sign()


def two_hot(value: Tensor) -> tuple[Tensor, Tensor]:
    """The bins on either side of `value`'s symlog, and the weights that average them to it. Both are ``[..., 2]``."""
    place = (symlog(value) / _SPACING + BINS // 2).clamp(0, BINS - 1)
    below = place.nan_to_num().floor().clamp_max(BINS - 2)
    share = place - below
    return torch.stack([below, below + 1], -1).long(), torch.stack([1 - share, share], -1)


def two_hot_loss(log_probs: Tensor, *values: Tensor) -> Tensor:
    """The cross-entropy of `log_probs` ``[..., bin]``, summed over the two-hot forms of `values`."""
    bins, weights = (torch.cat(parts, -1) for parts in zip(*map(two_hot, values), strict=True))
    return -(log_probs.gather(-1, bins) * weights).sum(-1)


def two_hot_mean(probs: Tensor) -> Tensor:
    """The value that `probs` ``[..., bin]`` stand for."""
    return symexp(probs @ torch.linspace(-_REACH, _REACH, BINS, device=probs.device))


def kl_losses(posterior: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
    """The dynamics loss, which moves only the prior, and the representation loss, which moves only the posterior.

    Both take probabilities ``[..., class, latent]``, and neither falls below the free nats.
    """
    log_posterior, log_prior = posterior.log(), prior.log()
    dynamics = (posterior.detach() * (log_posterior.detach() - log_prior)).sum((-2, -1))
    representation = (posterior * (log_posterior - log_prior.detach())).sum((-2, -1))
    return dynamics.clamp_min(FREE_NATS), representation.clamp_min(FREE_NATS)


def lambda_returns(reward: Tensor, discount: Tensor, value: Tensor, decay: float) -> Tensor:
    """``[time, ...]``: the return of each step, from its reward, its discount, and the value of where it led."""
    returns, blended = [value[-1]], reward + discount * (1 - decay) * value
    for own, carried in zip(blended.unbind()[::-1], (decay * discount).unbind()[::-1], strict=True):
        returns.append(torch.addcmul(own, carried, returns[-1]))
    return torch.stack(returns[:0:-1])


def spread(returns: Tensor) -> Tensor:
    """From the 5th to the 95th percentile."""
    ordered, last = returns.flatten().sort().values, returns.numel() - 1
    return ordered[round(0.95 * last)] - ordered[round(0.05 * last)]


def scaled(advantage: Tensor, spread: Tensor) -> Tensor:
    """Large returns are scaled down, but small ones are not scaled up: that would magnify noise."""
    return advantage / spread.clamp_min(1.0)
