"""A policy as an ONNX graph: a trace of the same `PolicyRunner` that plays it in training and evaluation."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from covey.core import saved_spaces, spaces
from covey.core.step import Frame, Group, heads_of
from covey.policy.critics import is_central
from covey.policy.inspection import inspection_of
from covey.policy.mapping import PolicyMapping, find_agent
from covey.policy.module import PolicyModule
from covey.policy.onboard import Onboard
from covey.policy.runner import PolicyRunner
from covey.util import nested
from covey.util.extras import needing
from covey.util.nested import Tensors

_CPU = torch.device("cpu")
_OPSET = 18


class ExportedModule(nn.Module):
    """Tensors in and out, as docs/deploying.md describes them.

    Each is ``[batch, ...]`` for that many agents; or with a team encoder, ``[batch, agent, ...]`` for that many teams.
    """

    def __init__(self, mapping: PolicyMapping, name: str, group: Group, column: int, extras: Collection[str]) -> None:
        """`column` is the agent's whose network and id it has, unless it is for a whole team."""
        super().__init__()
        self.module = module = mapping.modules[name]
        self.critics = mapping.critics() if "value" in extras and module.spec.learns else None
        self.group, self._heads = group, heads_of(group)
        self._name, self._member, self._extras = name, module.member_for(group, column), extras
        self._runner = PolicyRunner(group, None, module, _CPU)
        self._whole_team = bool(module.teamwork)
        self._runner.stand_for(module.spec.columns[group.name] if self._whole_team else [column], named=True)
        batch = (2, module.task.agents) if self._whole_team else (2,)
        example = spaces.rounded(group.observation_space, spaces.example(group.observation_space, 1))
        parts = spaces.split(group.observation_space, example, "obs")
        self.inputs: Tensors = {
            _name("obs", path): part.expand(*batch, *part.shape[1:]).clone()
            for (path, _), part in zip(spaces.leaves(group.observation_space), parts, strict=True)
        }
        """An example of each."""
        if self._whole_team:
            self.inputs["alive"] = torch.ones(batch, dtype=torch.bool)
        if module.takes_links and module.task.link_range is not None:
            self.inputs["links"] = torch.ones(*batch, module.task.agents, dtype=torch.bool)
        for head in self._heads:
            if head.n and group.name in mapping.config.masked and mapping.config.use_masks:
                shape = (*batch, *self._heads.mask_shape(head))
                self.inputs[_name("mask", head.path)] = torch.ones(shape, dtype=torch.bool)
        if module.pipeline.uses_previous:
            self.inputs["prev_reward"] = torch.zeros(batch)
        self._sizes = [1, *(blank.numel() for blank in module.blank.values())]
        if module.blank:
            self.inputs["memory"] = torch.zeros(*batch, sum(self._sizes))
        self.onboard = Onboard(mapping.config.export_metadata, group.name)
        self.inputs = self.inputs | self.onboard.more_inputs(batch, self.inputs)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(*tensors).values())

    def outputs(self, *tensors: Tensor) -> Tensors:
        given = self.onboard.cleaned(dict(zip(self.inputs, tensors, strict=True)))
        return self.onboard.filtered(given, self._of_policy(dict(given)))

    def _of_policy(self, given: Tensors) -> Tensors:
        group, module, rows = self.group, self.module, next(iter(given.values())).shape[0]
        if not self._whole_team:
            given = {name: x[:, None].expand(-1, module.actor.copies, *x.shape[1:]) for name, x in given.items()}
            given["alive"] = torch.ones(rows, module.actor.copies, dtype=torch.bool)
        obs, alive = spaces.assemble(group.observation_space, lambda path, _: given[_name("obs", path)]), given["alive"]
        runner = self._runner.copy()
        if module.blank:  # Its first entry says that the episode has begun, so zeros stand for any initial memory.
            begun, *parts = given["memory"].split(self._sizes, -1)
            for (name, blank), part in zip(module.blank.items(), parts, strict=True):
                flat = part.where(begun > 0, blank.flatten().float()).to(blank.dtype)
                runner.memory[name] = flat.reshape(*alive.shape, *blank.shape)
        previous: Tensors = {name: given[name] for name in ("prev_reward", "links") if name in given}
        mask = self._heads.join_masks([given.get(_name("mask", head.path)) for head in self._heads])
        view = runner.see(Frame.start(obs, mask, alive, alive), previous=previous)
        estimate = self.critics.estimate({self._name: view.batch}, self._name) if self.critics else {}
        figures = self._extras and inspection_of(module, view, estimate)
        action = runner.rules.narrowed(runner.reply(view, *module.actor.act(view.batch, None), traced=True))
        paths = (path for path, _ in spaces.leaves(group.action_space))
        parts = spaces.split(group.action_space, action, "action")
        outputs = {_name("action", path): part for path, part in zip(paths, parts, strict=True)}
        if module.blank:  # An agent that is not alive starts afresh.
            kept = [alive, *runner.memory.values()]
            outputs["next_memory"] = torch.cat([part.reshape(*alive.shape, -1).float() for part in kept], -1)
        for key in self._extras:
            if (figure := getattr(figures, key)) is None:
                raise ValueError(f"{key} cannot be exported: {_LACKING[key]}")
            outputs |= {name.replace("/", "."): part for name, part in nested.flatten({key: figure}).items()}
        return outputs if self._whole_team else {name: output[:, self._member] for name, output in outputs.items()}


_LACKING = {
    "probs": "this policy makes no discrete choice",
    "mean": "this policy has no Box action",
    "std": "this policy has no Box action",
    "value": "this run has no critic that matches its policy, or it is a central one, which needs the whole env",
}


def to_onnx(mapping: PolicyMapping, name: str | None, extras: Collection[str]) -> bytes:
    """`name` is of a group or an agent. It may be None if there is only one trained network."""
    with needing("onnx", "export"):
        import onnxscript  # noqa: F401 (torch's exporter runs on it)

    graph = _graph(mapping, name, extras)
    examples = tuple(graph.inputs.values())
    try:
        with torch.no_grad(), _quiet():
            outputs = graph.outputs(*examples)  # Layers that prepare themselves on first use do that outside the trace.
            program = torch.onnx.export(
                graph,
                examples,
                input_names=list(graph.inputs),
                output_names=list(outputs),
                dynamic_shapes=(tuple({0: "batch"} for _ in examples),),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.errors.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise ValueError(
            "this policy cannot be exported. A connector or encoder must be plain torch, and must not branch on the "
            f"values of tensors: {cause}"
        ) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    model = program.model_proto
    for key, space in {"observation": graph.group.observation_space, "action": graph.group.action_space}.items():
        model.metadata_props.add(key=f"{key}_space", value=json.dumps(saved_spaces.to_json(space)))
    known = mapping.config.export_metadata
    of_group = {key: known.get(key, {}).get(graph.group.name) for key in ("labels", "lidars", "safety")}
    for key, value in {"dt": known.get("dt"), **of_group}.items():
        if value:
            model.metadata_props.add(key=key, value=json.dumps(value))
    data: bytes = model.SerializeToString()
    return data


def _graph(mapping: PolicyMapping, name: str | None, extras: Collection[str]) -> ExportedModule:
    groups, networks = mapping.config.groups, dict[tuple[str, int], tuple[PolicyModule, int]]()
    for key, players in mapping.players.items():
        for column, player in enumerate(players):
            if isinstance(player, PolicyModule) and (player.spec.learns or name is not None):
                apart = (player.actor.copies > 1 or player.spec.ids) and not player.teamwork
                networks[key, column] = player, column if apart else 0
    if name is not None:
        wanted = None if name in groups else find_agent(groups, name)
        networks = {agent: network for agent, network in networks.items() if agent == wanted or agent[0] == name}
    if not networks:
        raise ValueError(f"{name!r} is played at random or by a script, so there is no network to export")
    if len(distinct := {network: agent for agent, network in reversed(networks.items())}) > 1:
        names = sorted(groups[key].names[column] for key, column in distinct.values())
        raise ValueError(f"a file holds one network, so name the group or agent whose it is, such as {names}")
    (module, _), (key, column) = distinct.popitem()
    fresh = PolicyMapping(mapping.config, _CPU)  # Tracing must leave nothing behind in the user's policy.
    fresh.load_weights(mapping.weights(), {} if is_central(module) else mapping.critic_weights())
    policy = next(policy for policy, each in mapping.modules.items() if each is module)
    return ExportedModule(fresh, policy, groups[key], column, extras).eval()


def _name(root: str, path: nested.Path) -> str:
    return ".".join([root, *map(str, path)])


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own workings, in every way that it can."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
