"""Whatever a user writes in a loss or an encoder gives eager torch's result, whether it is compiled or not."""

import argparse
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import itertools
import math
import operator
import os
import random
import re
import threading
import types
import typing
import weakref

import gymnasium
import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.nn import functional

import covey
from covey.algos.compilation import Compilation
from covey.compiler.guards import Guard
from covey.data.batch import Batch
from covey.training.run import Run

WIDTH = 4
SCALE = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method(covey.Algorithm):
    beta: float = 0.5


class Nets(nn.Module):
    def __init__(self):
        super().__init__()
        self.tasks, self.progress, self.generator = [], 0.0, torch.Generator().manual_seed(1)
        self.layer = nn.Linear(WIDTH, WIDTH)


def differentiated(loss, nets, batch):
    result = loss(nets.layer(batch.obs))
    weights = [each for each in nets.parameters() if each.requires_grad]
    return result.detach(), torch.autograd.grad(result.square().sum(), weights, materialize_grads=True)


def run(case, compiled, rows=(40, 40, 40), agents=3):
    """`case` takes the algorithm and its networks. It gives a loss, and perhaps a change to make between calls."""
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    nets, said, results = Nets(), [], []
    compilation = Compilation(Method(), [nets], enabled=compiled)
    compilation.say = said.append
    made = case(compilation.algorithm, nets)
    loss, change = made if isinstance(made, tuple) else (made, lambda: None)
    for step, count in enumerate(rows):
        compilation.advance(step, len(rows))
        if step:
            change()
        batch = Batch(obs=torch.randn(count, agents, WIDTH))
        call = functools.partial(compilation.call, "loss", functools.partial(differentiated, loss, nets), batch)
        results.append(call())
        compilation.check(call)
    after = nets.state_dict(), nets.generator.get_state(), torch.get_rng_state(), np.random.rand(), random.random()
    retraced = "it was traced anew" if compilation.uncompiled.retraces or compilation.uncaptured.retraces else None
    assert not compiled or any([said, compilation.kernels["loss"], compilation.graphs["loss"], retraced])
    return (results, after), next((line for line in said if line.startswith("Not c")), retraced)


def refusal(case, **keywords):
    """Why it was not compiled, or None. Either way it must equal eager torch, and leave all as that would."""
    (expected, _), (found, why) = run(case, False, **keywords), run(case, True, **keywords)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    return why


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=list(table))


def of(loss):
    return lambda algorithm, nets: loss


def through(make, call=operator.call):
    def case(algorithm, nets):
        nets.part = make()
        return lambda x: call(nets.part, x)

    return case


# State that changes between calls. All these have the same kernel, so that they share one compilation.


def attribute(make):
    def case(algorithm, nets):
        holder = make(algorithm, nets)
        return lambda x: x * holder.beta, lambda: object.__setattr__(holder, "beta", holder.beta + 1)

    return case


def with_beta(thing):
    thing.beta = 0.5
    return thing


def item(make, key):
    def case(algorithm, nets):
        nets.table = make()
        return lambda x: x * float(nets.table[key]), lambda: operator.setitem(nets.table, key, nets.table[key] + 1)

    return case


def class_attribute(hidden):
    def case(algorithm, nets):
        base = type("Base", (), {"beta": 0.5})
        holder = type("Derived", (base,), {})()
        owner = {"by nothing": base, "by a subclass": type(holder), "by the object": holder}[hidden]
        return lambda x: x * holder.beta, lambda: setattr(owner, "beta", holder.beta + 1)

    return case


def module_global(algorithm, nets):
    globals()["SCALE"] = 0.5
    return lambda x: x * SCALE, lambda: globals().update(SCALE=SCALE + 1)


def closure(algorithm, nets):
    beta = 0.5

    def change():
        nonlocal beta
        beta += 1

    return lambda x: x * beta, change


def executed(source, change):
    """As in `python -c` or a notebook, it has no file."""

    def case(algorithm, nets):
        exec(source, namespace := {})
        return namespace["loss"], lambda: exec(change, namespace)

    return case


def equal_sources(algorithm, nets):
    first, second = {"beta": 1}, {"beta": 0.5}
    for namespace in (first, second):
        exec("def read(): return beta", namespace)
    a, b = first["read"], second["read"]
    return lambda x: x * (a() * b()), lambda: second.update(beta=second["beta"] + 1)


def late_attribute(algorithm, nets):
    class Settings:
        beta = 0.25

    settings = Settings()
    return lambda x: x * settings.beta, lambda: vars(settings).update(beta=0.5)


def replaced_tensor(algorithm, nets):
    nets.beta = torch.tensor(0.5)
    return lambda x: x * nets.beta, lambda: setattr(nets, "beta", nets.beta + 1)


def read_by_torch(algorithm, nets):
    """Only the scheduler's own method names the attribute that changes."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return lambda x: x * scheduler.get_last_lr()[0], lambda: (optimizer.step(), scheduler.step())


def subclassed_layer(algorithm, nets):
    nets.part = type("Leaky", (nn.LeakyReLU,), {})(0.5)
    return nets.part, lambda: setattr(nets.part, "negative_slope", nets.part.negative_slope + 1)


@dataclasses.dataclass
class Options:
    beta: float


def whole_dataclass(algorithm, nets):
    options = Options(0.5)
    return lambda x: x * dataclasses.astuple(options)[0], lambda: setattr(options, "beta", options.beta + 1)


def decorated(algorithm, nets):
    holder = types.SimpleNamespace(beta=0.5)
    read = torch.no_grad()(lambda holder=holder: holder.beta)
    return lambda x: x * read(), lambda: setattr(holder, "beta", holder.beta + 1)


def cached(decorate, *, filled):
    def case(algorithm, nets):
        settings = decorate(lambda: types.SimpleNamespace(beta=0.5))
        if filled:
            settings()
        return lambda x: x * settings().beta, lambda: setattr(settings(), "beta", settings().beta + 1)

    return case


def cleared(decorate):
    def case(algorithm, nets):
        beta = decorate(lambda: 0.5 + len(clearings))
        clearings = []
        return lambda x: x * beta(), lambda: (clearings.append(1), beta.cache_clear(), beta())

    return case


def member(kind, read):
    def case(algorithm, nets):
        table = {"beta": 0.5}
        holder = kind(table)
        return lambda x: x * read(holder), lambda: table.update(beta=table["beta"] + 1)

    return case


def with_class(**members):
    return type("Holder", (), members)()


def new_class(algorithm, nets):
    holder = with_class(beta=0.5)
    return lambda x: x * holder.beta, lambda: setattr(holder, "__class__", type(with_class(beta=holder.beta + 1)))


def late(change):
    return lambda algorithm, nets: (lambda x: x * 0.5, lambda: change(nets))


CHANGING = {
    "algorithm": attribute(lambda algorithm, nets: algorithm),
    "nets": attribute(lambda algorithm, nets: with_beta(nets)),
    "layer": attribute(lambda algorithm, nets: with_beta(nets.layer)),
    "weight": attribute(lambda algorithm, nets: with_beta(nets.layer.weight)),
    "namespace": attribute(lambda *_: types.SimpleNamespace(beta=0.5)),
    "arguments": attribute(lambda *_: argparse.Namespace(beta=0.5)),
    "subclass of dict": attribute(lambda *_: with_beta(type("Config", (dict,), {})())),
    "list": item(lambda: [0.5], 0),
    "dict": item(lambda: {"beta": 0.5}, "beta"),
    "deque": item(lambda: collections.deque([0.5]), 0),
    "array": item(lambda: np.array([0.5]), 0),
    **{f"class, hidden {by}": class_attribute(by) for by in ("by nothing", "by a subclass", "by the object")},
    "global": module_global,
    "closure": closure,
    "executed global": executed("beta = 0.5\ndef loss(x): return x * beta", "beta += 1"),
    "executed class": executed("class C: beta = 0.5\ndef loss(x): return x * C.beta", "C.beta += 1"),
    "executed default": executed("b = [0.5]\ndef loss(x, c=b): return x * c[0]", "b[0] += 1"),
    "equal sources": equal_sources,
    "late attribute": late_attribute,
    "replaced tensor": replaced_tensor,
    "read by torch": read_by_torch,
    "subclassed layer": subclassed_layer,
    "whole dataclass": whole_dataclass,
    "decorated": decorated,
    "cache": cached(functools.cache, filled=True),
    "empty cache": cached(functools.cache, filled=False),
    "cache with a limit": cached(functools.lru_cache(2), filled=True),
    "cleared cache": cleared(functools.cache),
    "cleared cache with a limit": cleared(functools.lru_cache(2)),
    "chain map": member(collections.ChainMap, lambda holder: holder["beta"]),
    "enum": member(lambda table: enum.Enum("Mode", {"ON": table}).ON, lambda holder: holder.value["beta"]),
    "metaclass": member(lambda t: type("Meta", (type,), {"table": t})("C", (), {}), lambda c: c.table["beta"]),
    "default of an alias": member(lambda t: with_class(__call__=lambda _, t=t: t["beta"]), lambda holder: holder()),
    "partial method": member(
        lambda t: with_class(get=functools.partialmethod(lambda _, t: t["beta"], t)), lambda holder: holder.get()
    ),
    "subclass of int": attribute(lambda *_: with_beta(type("Level", (int,), {})())),
    "new class": new_class,
    "late forward hook": late(lambda nets: nets.layer.register_forward_hook(lambda _, __, y: 2 * y)),
    "late gradient hook": late(lambda nets: nets.layer.weight.register_hook(lambda gradient: 2 * gradient)),
    "late freezing": late(lambda nets: nets.layer.bias.requires_grad_(False)),
    "late forward": late(lambda nets: setattr(nets.layer, "forward", lambda x: x * nets.layer.bias)),
}


@cases(CHANGING)
def test_a_trace_is_dropped_when_what_it_read_changes(case):
    assert refusal(case) == "it was traced anew"


@cases(CHANGING)
def test_so_is_a_graph(case, graphs):
    refusal(case, rows=(40,) * 5)


def in_environment(algorithm, nets):
    os.environ["BETA"] = "1"
    return lambda x: x * float(os.environ["BETA"]), lambda: os.environ.update(BETA="2")


def in_context(algorithm, nets):
    beta = contextvars.ContextVar("beta", default=0.5)
    return lambda x: x * beta.get(), lambda: beta.set(2.0)


def in_thread(algorithm, nets):
    local = with_beta(threading.local())
    return lambda x: x * local.beta, lambda: setattr(local, "beta", 2.0)


def in_weak_dict(algorithm, nets):
    table = weakref.WeakKeyDictionary({nets: 0.5})
    return lambda x: x * table[nets], lambda: table.update({nets: 2.0})


def counter(make):
    def case(algorithm, nets):
        source = make()
        return lambda x: x * sum(itertools.islice(source, 1))

    return case


HIDDEN = {
    "environment": in_environment,
    "context": in_context,
    "weak dict": in_weak_dict,
    "thread": in_thread,
    "slots": attribute(lambda *_: with_beta(type("Slotted", (), {"__slots__": ("beta",)})())),
    "list with slots": attribute(lambda *_: with_beta(type("Slotted", (list,), {"__slots__": ("beta",)})())),
    "bytes": item(lambda: type("Bytes", (bytearray,), {})(1), 0),
    "record": item(lambda: np.zeros(1, [("beta", "f4")])[0], "beta"),
    "generator": counter(lambda: (k for k in range(9))),
    "iterator": counter(lambda: type("Count", (itertools.count,), {})()),
}


@cases(HIDDEN)
def test_state_that_cannot_be_watched_is_read_in_python(case, monkeypatch):
    monkeypatch.setenv("BETA", "0")
    assert "whose state cannot be watched" in refusal(case)


def test_a_cache_keeps_what_eager_code_would_have_put_there():
    def growing(algorithm, nets):
        calls = functools.cache(lambda: [])
        return lambda x: (calls().append(1), x * len(calls()))[1]

    def by_tensor(algorithm, nets):
        doubled = functools.cache(lambda x: 2 * x)
        return lambda x: doubled(x)

    assert "side effect on a list" in refusal(growing)
    assert "adds to a function's cache" in refusal(by_tensor)


def in_stages(p):
    stage = (p > 0.25) + (p > 0.5)
    first = second = 1 + p * 0
    second *= 0.5
    return 0.1**stage * first + second + ~(p > 0.5) + round(4 * p) // 2 % 2 + math.floor(p * 3) + float_sum(p)


def float_sum(p):
    return sum([p, p**2, 2**p, abs(-p)]) + np.cos(p) * isinstance(p, float)


COEFFICIENTS = {
    "arithmetic": in_stages,
    "branches": lambda p: min(2 * p, 1) * (max(p, 0.3) if p < 0.7 else -1.0) + (p or 5.0),
    "a type that changes": lambda p: 0.5 * 2 ** (1 - round(4 * p)),
}


@pytest.mark.parametrize("coefficient", COEFFICIENTS.values(), ids=list(COEFFICIENTS))
@pytest.mark.parametrize("as_graph", [False, True])
def test_progress_is_a_python_number_and_the_loss_stays_compiled(coefficient, as_graph, request):
    if as_graph:
        request.getfixturevalue("graphs")
    assert refusal(lambda algorithm, nets: lambda x: x * coefficient(nets.progress), rows=(40,) * 12) is None


def test_progress_raises_pythons_error_when_python_would():
    with pytest.raises(ZeroDivisionError):
        run(lambda algorithm, nets: lambda x: x * (1 / (nets.progress - 0.5)), True, rows=(40,) * 4)


def test_a_part_whose_state_keeps_changing_runs_in_python():
    assert refusal(closure, rows=(40,) * 12) == "Not compiled: loss, because it reads a cell, which keeps changing"


def test_a_hook_on_all_modules_is_noticed():
    hook = nn.modules.module.register_module_forward_hook
    results = []
    for compiled in (False, True):
        with contextlib.ExitStack() as hooks:
            case = late(lambda nets: hooks.enter_context(hook(lambda _, __, y: 2 * y)))
            results.append(run(case, compiled)[0])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def buffer_changed_outside(algorithm, nets):
    nets.register_buffer("beta", torch.tensor(0.5))
    return lambda x: x * nets.beta, lambda: nets.beta.add_(1)


def unread_state(algorithm, nets):
    holder = types.SimpleNamespace(beta=0.5, calls=0)
    return lambda x: x * holder.beta, lambda: setattr(holder, "calls", holder.calls + 1)


Pair = collections.namedtuple("Pair", "beta other")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def penalty(x):
    (slope,) = torch.autograd.grad((x.tanh() * x).sum(), x, create_graph=True)
    return (slope.norm(dim=-1) - 1).square()


def hooked(x):
    x.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return x


def normal(x):
    p, q = distributions.Normal(x, x.exp()), distributions.Normal(torch.zeros_like(x), 1.0)
    return p.log_prob(p.rsample().detach()) + p.entropy() + distributions.kl_divergence(p, q)


def categorical(x):
    p, q = distributions.Categorical(logits=x), distributions.Categorical(probs=x.sigmoid())
    return p.log_prob(x.argmax(-1)) + p.entropy() + distributions.kl_divergence(p, q)


def losses(x):
    y = x.detach().flip(-1)
    each = functional.mse_loss(x, y, reduction="none") + functional.smooth_l1_loss(x, y, reduction="none")
    means = functional.mse_loss(x, y) + functional.smooth_l1_loss(x, y) + functional.l1_loss(x, y)
    return each + means + functional.binary_cross_entropy_with_logits(x, y.sigmoid())


def cross_entropy(x):
    logits, labels = x.flatten(0, 1), x.flatten(0, 1).argmin(-1)
    return functional.cross_entropy(logits, labels, reduction="none") + functional.cross_entropy(logits, labels)


def lengths(x):
    similar = functional.cosine_similarity(x, x.flip(1), -1)
    return similar + x.norm(dim=-1) + x.std(-1) + functional.normalize(x, dim=-1)[..., 0] + x.norm(1, -1)


def masked_attention(part, x):
    padding = (x[..., 0] > 0) & (torch.arange(x.shape[1]) > 0)
    mask = torch.ones(3, 3).triu(1).bool()
    mixed, weights = part(x, x[..., :2], x[..., 1:], padding, attn_mask=mask, average_attn_weights=False)
    return mixed + weights[:, 1, :, :1] + part(x, x[..., :2], x[..., 1:], padding, need_weights=False)[0]


def inferring(make, call):
    """A run's networks are in eval mode, in which torch has faster paths for code without gradients."""

    def loss(part, x):
        with torch.no_grad():
            scale = call(part, x)
        return scale * call(part, x)

    return through(lambda: make().eval(), loss)


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True, **options)


def padded(part, x):
    return part(x, src_key_padding_mask=(torch.arange(3) == 2) & (x[..., 0] > 0))


PURE = {
    "idle dropout and batch norm": inferring(lambda: nn.Sequential(nn.Dropout(), nn.BatchNorm1d(3)), operator.call),
    "idle transformer": inferring(encoder_layer, padded),
    "masked multihead": through(
        lambda: nn.MultiheadAttention(WIDTH, 2, kdim=2, vdim=3, batch_first=True), masked_attention
    ),
    "spreads": of(lambda x: x.var((0, 1), unbiased=False) + torch.std(x, dim=1, keepdim=True, correction=0) + x.var()),
    "progress": lambda algorithm, nets: lambda x: x * (algorithm.beta * (1 - nets.progress)),
    "progress with flags": lambda algorithm, nets: lambda x: (nets.progress / 2 * (x > 0) * x).mean() * nets.progress,
    "buffer changed outside": buffer_changed_outside,
    "unread state": unread_state,
    "numpy and math": of(lambda x: x * float(np.sqrt(np.prod(x.shape[1:])) * math.log(np.pi))),
    "named tuple": of(lambda x, pair=Pair(0.5, None): x * pair.beta * Pair(1, 2).other),  # noqa: B008
    "noise": lambda algorithm, nets: lambda x: x * torch.randn_like(x) + torch.rand(x.shape, generator=nets.generator),
    "layer norm": through(lambda: nn.LayerNorm(WIDTH)),
    "gru cell": through(lambda: nn.GRUCell(WIDTH, WIDTH), lambda part, x: part(x[:, 0], x[:, 1])),
    "attention": of(lambda x: functional.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None])),
    "multihead": through(lambda: nn.MultiheadAttention(WIDTH, 2, batch_first=True), lambda part, x: part(x, x, x)[0]),
    "transformer": through(lambda: encoder_layer(dropout=0)),
    "normal": of(normal),
    "categorical": of(categorical),
    "losses": of(losses),
    "cross entropy": of(cross_entropy),
    "lengths": of(lengths),
    "over the batch": of(lambda x: (x - x.mean(0)) / (x.std() + 1e-8) + x.sum() / len(x)),
    "agents": of(lambda x: x.roll(1, 1) * functional.one_hot(x.argmax(-1), WIDTH) + torch.einsum("bai,bci->bai", x, x)),
    "own function": of(lambda x: Reversed.apply(x).tanh()),
    "gradient hook": of(hooked),
    "gradient penalty": of(penalty),
}


@pytest.mark.slow_after(1)
@cases(PURE)
def test_pure_code_is_compiled_for_any_number_of_rows(case):
    assert refusal(case, rows=(40, 1, 300)) is None


def test_a_distribution_still_refuses_bad_arguments():
    def case(algorithm, nets):
        scale = torch.ones(())
        return lambda x: distributions.Normal(x, scale, validate_args=True).entropy() + x, scale.neg_

    with pytest.raises(ValueError, match="Expected parameter scale"):
        run(case, True)


def counted_in_place(algorithm, nets):
    nets.register_buffer("calls", torch.zeros(()))
    return lambda x: x * nets.calls.add_(1)


def counted(algorithm, nets):
    nets.calls = 0

    def loss(x):
        nets.calls += 1
        return x * nets.calls

    return loss


def appended(algorithm, nets):
    seen = []
    return lambda x: (seen.append(1), x * len(seen))[1]


def reshaped_in_place(algorithm, nets):
    nets.register_buffer("scale", torch.ones(()))
    return lambda x: x * nets.scale.unsqueeze_(0).sum()


def switched(algorithm, nets):
    """The trace fails while the layer is switched off."""
    nets.part = nn.Dropout(0.5)

    def loss(x):
        scale = 2 if nets.part.training and nets.layer.bias.requires_grad else 3
        nets.eval().requires_grad_(False)
        x = x * x.sum().item()
        nets.train().requires_grad_(True)
        return x * scale

    return loss


def reads_gradient(algorithm, nets):
    bias = nets.layer.bias
    bias.grad = torch.ones(WIDTH)
    return lambda x: x * bias.grad, lambda: setattr(bias, "grad", bias.grad + 1)


def sampled_space(algorithm, nets):
    space = gymnasium.spaces.Discrete(2, seed=1)
    return lambda x: x * int(space.sample() + 1)


def swallowed(x):
    try:
        return x * x.max().item()
    except Exception:
        return x


class Peeking(Reversed):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * (gradient.tolist()[0][0][0] > 0)


IMPURE = {
    "counter buffer": counted_in_place,
    "counter": counted,
    "list of calls": appended,
    "reshaped buffer": reshaped_in_place,
    "modes": switched,
    "hook on a weight": lambda _, nets: lambda x: (nets.layer.bias.register_hook(lambda g: 2 * g), x)[1],
    "gradient": reads_gradient,
    "branch": of(lambda x: x if x.mean() > 0 else -x),
    "function of progress": lambda algorithm, nets: lambda x: x * math.exp(nets.progress),
    "hasattr": lambda algorithm, nets: (lambda x: x * (1 + hasattr(nets, "beta")), lambda: with_beta(nets)),
    "item": of(lambda x: x / x.std().item()),
    "numpy": of(lambda x: x * float(np.mean(x.detach().numpy()))),
    "swallowed error": of(swallowed),
    "numbers in backward": of(lambda x: Peeking.apply(x)),
    "mask": of(lambda x: x[x > 0].mean()),
    "np.random": of(lambda x: x * np.random.rand()),
    "numpy generator": lambda *_: lambda x, rng=np.random.default_rng(0): x * rng.random(),  # noqa: B008
    "random": of(lambda x: x * random.random()),
    "space": sampled_space,
    "one draw": of(lambda x: x * torch.randn(())),
    "new generator": of(lambda x: x * torch.randn(x.shape, generator=torch.Generator())),
    "seeding": of(lambda x: (torch.manual_seed(3), x * torch.randn_like(x))[1]),
    "transposed noise": of(lambda x: x.mT * torch.rand_like(x.mT)),
    "bernoulli": of(lambda x: x * torch.bernoulli(x.detach().sigmoid())),
    "sampled choice": of(lambda x: x[..., 0] * distributions.Categorical(logits=x).sample()),
    "dropout": through(lambda: nn.Dropout(0.5)),
    "transformer with dropout": through(encoder_layer),
    "nested transformer": inferring(lambda: nn.TransformerEncoder(encoder_layer(), 1), padded),
    "batch norm": through(lambda: nn.BatchNorm1d(3)),
    "spectral norm": through(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))),
    "rolled rows": of(lambda x: x * x.roll(1, 0)),
    "shuffled rows": of(lambda x: x * x[torch.randperm(len(x))]),
    "pairs of rows": of(lambda x: x[:, 0] @ x[:, 1].T),
    "unknown operator": of(lambda x: x.sort(-1).values + x.lgamma()),
    "type of progress": lambda algorithm, nets: lambda x: x * (type(nets.progress) is float),
    "type in a helper": lambda algorithm, nets: lambda x, kind=lambda p: type(p): x * (kind(nets.progress) is float),
    "progress in an array": lambda algorithm, nets: lambda x: x * np.array([nets.progress, 1.0]).sum(),
    "identity of a comparison": lambda algorithm, nets: lambda x: x * ((nets.progress < 0.5) is True),
    "progress in a list": lambda algorithm, nets: lambda x: x * torch.tensor([nets.progress]),
    "progress as a key": lambda algorithm, nets: lambda x: x * {False: 1.0, True: 2.0}[nets.progress > 0.5],
    "sparse": lambda *_: lambda x, links=torch.eye(3).to_sparse(): x + links.t().to_dense().sum(),  # noqa: B008
    "axis of a scalar": of(lambda x: x * torch.ones(()).cumsum(0)),
    "fixed rows": of(lambda x: x.view(40, -1)),
}
REASONS = {
    "changes an input or a weight in place": ["counter buffer", "reshaped buffer", "batch norm"],
    "assigns to calls": ["counter"],
    "side effect on a list": ["list of calls"],
    "takes the numbers out of a tensor": ["modes", "gradient", "item", "numpy", "numbers in backward"],
    "adds a hook": ["hook on a weight"],
    "branches on a tensor's value": ["branch"],
    "changes during the run as a Python value": [
        "function of progress",
        "progress in an array",
        "progress in a list",
        "progress as a key",
    ],
    "may look at the type of progress": ["type of progress", "type in a helper", "identity of a comparison"],
    "uses hasattr": ["hasattr"],
    "has a try statement": ["swallowed error"],
    "shape depends on values": ["mask"],
    "whose state cannot be watched": ["np.random", "numpy generator", "random"],
    "from a space or an env": ["space"],
    "for one row after another": ["one draw", "transposed noise"],
    "does not do the same for every batch": ["new generator"],
    "generator's manual_seed": ["seeding"],
    "operator bernoulli": ["bernoulli", "dropout"],
    "operator multinomial": ["sampled choice"],
    "operator _nested_tensor": ["nested transformer"],
    "operator div": ["spectral norm"],
    "operator randperm": ["shuffled rows"],
    "operator lgamma": ["unknown operator"],
    "reshapes the axis of rows": ["transformer with dropout"],
    "picks or reorders rows": ["rolled rows"],
    "each row with every other": ["pairs of rows"],
    "a sparse or nested tensor": ["sparse"],
    "an axis of a tensor that has none": ["axis of a scalar"],
    "on stand-ins for its inputs, it fails with RuntimeError: shape": ["fixed rows"],
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", IMPURE)
def test_other_code_runs_eagerly_and_tracing_leaves_no_mark(name):
    (reason,) = (reason for reason, names in REASONS.items() if name in names)
    assert reason in refusal(IMPURE[name])


@cases(IMPURE)
def test_it_is_captured_only_if_its_replay_does_the_same(case, graphs):
    refusal(case, rows=(40,) * 4)


def test_a_print_appears_once_for_each_call(capsys):
    run(of(lambda x: (print("called"), x)[1]), True)
    assert capsys.readouterr().out == "called\n" * 3


BY_ROWS = {
    "threshold": of(lambda x: x * 0.5 if len(x) < 256 else x * 2.0),
    "lone row": of(lambda x: x * 0.5 if len(x) > 1 else x),
    "cap": of(lambda x: x * min(len(x), 256)),
    "rounding": of(lambda x: x * (len(x) // 64)),
    "choice of tensor": of(lambda x: [x * 0.5, x * 2.0][len(x) > 256]),
    "first rows": of(lambda x: x[:200] * 0.5),
    "squeezing": of(lambda x: x.squeeze().sum(1)),
    "progress by rows": lambda algorithm, nets: lambda x: x * (nets.progress * len(x)),
}


@cases(BY_ROWS)
def test_code_may_depend_on_the_number_of_rows(case):
    reason = "picks or reorders rows" if case is BY_ROWS["first rows"] else "depends on the number of rows"
    assert reason in refusal(case, rows=(100, 300, 1))


PRIMES = {
    "constant": (of(lambda x: x * 101 + x / 202), 3),
    "constants": (of(lambda x: x * 101 + 103), 3),
    "width": (through(lambda: nn.Sequential(nn.Linear(WIDTH, 101), nn.LayerNorm(101), nn.Linear(101, 103))), 3),
    "team": (of(lambda x: x.mean(1, keepdim=True).expand_as(x) * x), 101),
}


@pytest.mark.parametrize(("case", "agents"), PRIMES.values(), ids=list(PRIMES))
def test_a_size_or_a_constant_may_equal_the_rows_of_a_trace(case, agents):
    assert refusal(case, rows=(101, 7), agents=agents) is None


# Whole runs.


class Attending(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.embed = nn.Linear(space.shape[0], 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)

    def forward(self, obs, alive):
        rows, agents, _ = obs.shape
        return self.layer(self.embed(obs), src_key_padding_mask=~alive).reshape(rows, agents, -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Annealed(covey.MAPPO):
    weights = [0.5]  # noqa: RUF012

    def prepare(self, nets, batch):
        self.weights[0] = 0.5 if nets.progress < 0.5 else 50.0
        return super().prepare(nets, batch)

    def loss(self, nets, batch):
        (mode,) = nets.actor(batch).mode()
        return super().loss(nets, batch) | {"size_loss": self.weights[0] * mode.square().sum(-1)}


def train(out, algo, **keywords):
    options = {"hidden": (8,), "rollout_steps": 4, "epochs": 1}
    covey.train("navigation", algo, algo_args=options, steps=128, num_envs=8, out=out, verbose=False, **keywords)
    return {k: each for k, each in Run(out).read_checkpoint().items() if not re.search("eager|retraces|seconds", k)}


@pytest.mark.slow
def test_a_run_with_attention_is_compiled_whole(tmp_path):
    found, expected = (train(tmp_path / str(on), "mappo", critic_encoder=Attending, compile=on) for on in (True, False))
    assert_alike(found, expected)


def test_a_run_whose_loss_changes_midway_equals_the_eager_one(tmp_path, monkeypatch):
    monkeypatch.setattr("covey.api.choices._STEPS_WORTH_COMPILING", 0)
    assert_alike(*(train(tmp_path / str(how), Annealed, compile=how) for how in ("auto", False)))
    assert_alike(*(train(tmp_path / f"strict {how}", Annealed, compile=how) for how in (True, False)))


def assert_alike(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_what_typing_extensions_puts_into_typing_is_not_taken_for_the_users_code():
    """torch 2.7 subscripts a type in each backward pass."""
    guard, novel = Guard([]), type("Novel", (), {})  # `typing` remembers what it has subscripted.
    with guard.watching():
        typing.Sequence[novel]
    assert not guard.runs_users_code
