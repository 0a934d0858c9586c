"""Running modules as one fused perceptron, where a GPU has kernels for that."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from covey.fused import launching
from covey.fused.perceptron import Layer, is_narrow, is_worthwhile, perceptron
from covey.fused.stacking import stacked
from covey.util import nested
from covey.util.nested import Nested

_NAMES: dict[type, str] = {nn.ReLU: "relu", nn.Tanh: "tanh", nn.ELU: "elu", nn.SiLU: "silu"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Front(NamedTuple):
    """The first step of a module: any function from its inputs to ``[..., feature]``."""

    function: Callable[[Nested], Tensor]


class Linear(NamedTuple):
    """The weights of an `nn.Linear`; or those of twins, as ``[twin, input, output]`` and ``[twin, 1, output]``."""

    weight: Tensor
    bias: Tensor


class _Layers(NamedTuple):
    front: Front | None
    linears: list[Linear]
    activations: list[str]


def fused(stages: Sequence[Iterable[nn.Module]], inputs: Nested, offset: Tensor | None = None) -> Tensor | None:
    """What the `stages` give, one after another; or None, if the caller must run them itself.

    A stage has one module that all share, or one for each agent, and then `inputs` lead with ``[batch, agent]``. A
    module can take part if it is a `Linear`, an activation, a `Sequential`, or has a method `steps` that lists those.
    An `offset`, ``[batch, unit]``, is added for each agent to the first layer, before its activation.
    """
    members = [*zip(*stages, strict=True)]
    chains = [chain for modules in members if (chain := _chain(modules))]
    if len(chains) < len(members) or not _is_suited(chains):
        return None
    if (x := _features(chains, inputs)) is None:
        return None
    first, each_own = chains[0], len(chains) > 1
    tensors = [[tensor for linear in chain.linears for tensor in linear] for chain in chains]
    weights = stacked(tensors) if each_own else tensors[0]
    has_twins = first.linears[0].weight.ndim == 3
    pairs = zip(weights[::2], weights[1::2], first.activations, strict=True)
    layers = [Layer(w.mT, b.squeeze(-2), name) if has_twins else Layer(w, b, name) for w, b, name in pairs]
    return _by_rows(layers, x, offset, each_own, has_twins)


def through(module: nn.Module, x: Tensor) -> Tensor:
    """``module(x)``, fused if it can be."""
    y = fused([[module]], x) if launching.is_allowed() else None
    return module(x) if y is None else y


def _by_rows(layers: Sequence[Layer], x: Tensor, offset: Tensor | None, each_own: bool, has_twins: bool) -> Tensor:
    """The output is ``[..., unit]``, or for twins ``[..., twin, unit]``."""
    members = layers[0].weight.shape[:-2]
    x = x.movedim(1, 0) if each_own else x
    batch = x.shape[each_own:-1]
    rows = x.flatten(int(each_own), -2)
    rows = rows.unsqueeze(-3).expand(*members, -1, -1) if has_twins else rows
    y = perceptron(rows, layers, None if offset is None else offset.expand(*members, -1, -1))
    y = y.movedim(-3, -2) if has_twins else y
    y = torch.unflatten(y, int(each_own), batch)
    return y.movedim(0, 1) if each_own else y


def _steps(module: Any) -> list[Any]:
    if not issubclass(kind := type(module), nn.Module):
        return [module]
    if any(vars(module)[name] for name in _HOOKS) or "forward" in vars(module):
        return [None]
    if kind is nn.Linear:
        return [None if module.bias is None else Linear(module.weight, module.bias)]
    if kind in _NAMES:
        return [_NAMES[kind] if getattr(module, "alpha", 1) == 1 else None]
    parts = module if kind is nn.Sequential else vars(kind)["steps"](module) if "steps" in vars(kind) else [None]
    return [step for part in parts for step in _steps(part)]


def _chain(modules: Sequence[nn.Module]) -> _Layers | None:
    """None unless they are linear layers, each with at most one activation, after at most one `Front`."""
    steps = [step for module in modules for step in _steps(module)]
    chain = _Layers(steps.pop(0) if steps and isinstance(steps[0], Front) else None, [], [])
    for step in steps:
        if isinstance(step, Linear):
            chain.linears.append(step)
            chain.activations.append("none")
        elif isinstance(step, str) and chain.activations[-1:] == ["none"]:
            chain.activations[-1] = step
        else:
            return None
    return chain


def _is_suited(chains: Sequence[_Layers]) -> bool:
    """Whether the members are alike, and kernels would save launches."""
    forms = [
        (chain.front is None, chain.activations, [each.weight.shape for each in chain.linears]) for chain in chains
    ]
    weights = [each.weight for each in chains[0].linears]
    if not weights or any(form != forms[0] for form in forms) or not is_worthwhile(weights[0]):
        return False
    return len(chains) > 1 or (any(map(is_narrow, weights)) and chains[0].activations != ["none"])


def _features(chains: Sequence[_Layers], inputs: Nested) -> Tensor | None:
    """What goes into the first layer. None for inputs that do not fit, for which the modules raise torch's errors."""
    fronts = [chain.front.function for chain in chains if chain.front]
    if len(chains) == len(fronts) == 1 and fronts[0] is not Tensor.float:
        return fronts[0](inputs)
    if fronts and fronts[0] is not Tensor.float:
        return torch.stack([front(nested.apply(lambda x, i=i: x[:, i], inputs)) for i, front in enumerate(fronts)], 1)
    if not isinstance(inputs, Tensor):
        return None
    x, weight = inputs.float() if fronts else inputs, chains[0].linears[0].weight
    has_batch = x.ndim > 2 and x.shape[1] == len(chains) if len(chains) > 1 else x.ndim > 1
    return (
        x if has_batch and x.shape[-1] == weight.shape[1] and x.dtype == weight.dtype and launching.usable(x) else None
    )
