"""One agent's policy as an ONNX graph: a trace of the same `Seat` that plays it in training and evaluation."""

import contextlib
import copy
import io
import json
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from covey.core import nested, saved_spaces, spaces
from covey.core.extras import needing
from covey.core.heads import Heads
from covey.core.nested import Tensors
from covey.core.step import Frame, Group, heads_of
from covey.training.pilot import Pilot, Seat
from covey.training.policy import Policy, find_agent

_CPU = torch.device("cpu")
_OPSET = 18


class Graph(nn.Module):
    """Tensors in and out, each ``[batch, ...]`` for that many agents. docs/deploying.md describes them."""

    def __init__(self, pilot: Pilot, group: Group, member: int, *, masked: bool) -> None:
        """`member` is which of the pilot's networks to use, if its agents do not share one."""
        super().__init__()
        self.pilot, self._group, self._member, self._heads = pilot, group, member, heads_of(group)
        self._seat = Seat(group, None, pilot, _CPU)
        parts = spaces.split(group.observation_space, spaces.example(group.observation_space, 2), "obs")
        self.inputs: Tensors = {
            _name("obs", path): part.float() if part.is_floating_point() else part
            for (path, _), part in zip(spaces.leaves(group.observation_space), parts, strict=True)
        }
        """An example of each."""
        for head in self._heads:
            if masked and head.n:
                self.inputs[_name("mask", head.path)] = torch.ones(2, *self._heads.mask_shape(head), dtype=torch.bool)
        if pilot.pipeline.uses_previous:
            self.inputs["prev_reward"] = torch.zeros(2)
        self.outputs = [_name("action", path) for path, _ in spaces.leaves(group.action_space)]
        self._sizes = [1, *(blank.numel() for blank in pilot.blank.values())]
        if pilot.blank:
            self.inputs["memory"] = torch.zeros(2, sum(self._sizes))
            self.outputs.append("next_memory")

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        group, pilot, copies = self._group, self.pilot, self.pilot.actor.copies
        given = {
            name: tensor[:, None].expand(-1, copies, *tensor.shape[1:])
            for name, tensor in zip(self.inputs, tensors, strict=True)
        }
        obs = spaces.assemble(group.observation_space, lambda path, _: given[_name("obs", path)])
        everyone = torch.ones(tensors[0].shape[0], copies, dtype=torch.bool)
        seat = copy.copy(self._seat)
        seat.memory = {}
        if pilot.blank:  # Its first entry says that the episode has begun, so zeros stand for any initial memory.
            begun, *parts = given["memory"].split(self._sizes, -1)
            for (name, blank), part in zip(pilot.blank.items(), parts, strict=True):
                flat = part.where(begun > 0, blank.flatten().float()).to(blank.dtype)
                seat.memory[name] = flat.reshape(*everyone.shape, *blank.shape)
        previous = {"prev_reward": given["prev_reward"]} if "prev_reward" in given else None
        view = seat.see(Frame.start(obs, _mask(self._heads, given), everyone, everyone), previous=previous)
        chosen = pilot.actor.act(view.flow.obs, view.flow.mask, view.memory.get("actor"), None)
        action = seat.reply(view, *chosen, traced=True)
        outputs = spaces.split(group.action_space, action, "action")
        if pilot.blank:
            kept = [everyone, *seat.memory.values()]
            outputs.append(torch.cat([part.reshape(*everyone.shape, -1).float() for part in kept], -1))
        return tuple(output[:, self._member] for output in outputs)


def to_onnx(policy: Policy, name: str | None) -> bytes:
    """`name` is of a group or an agent. It may be None if there is only one trained network."""
    with needing("onnx", "export"):
        import onnxscript  # noqa: F401 (torch's exporter runs on it)

    graph = _graph(policy, name)
    examples = tuple(graph.inputs.values())
    try:
        with torch.no_grad(), _quiet():
            graph(*examples)  # Layers that prepare themselves on first use must do that outside the trace.
            program = torch.onnx.export(
                graph,
                examples,
                input_names=list(graph.inputs),
                output_names=graph.outputs,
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
    for key, space in {"observation": graph._group.observation_space, "action": graph._group.action_space}.items():
        model.metadata_props.add(key=f"{key}_space", value=json.dumps(saved_spaces.to_json(space)))
    data: bytes = model.SerializeToString()
    return data


def _graph(policy: Policy, name: str | None) -> Graph:
    networks: dict[tuple[str, int], tuple[Pilot, int]] = {}
    for key, players in policy._players.items():
        for column, player in enumerate(players):
            if isinstance(player, Pilot) and (player.role.learns or name is not None):
                networks[key, column] = player, players[:column].count(player) if player.actor.copies > 1 else 0
    if name is not None:
        agent = None if name in policy.groups else find_agent(policy.groups, name)
        networks = {seat: network for seat, network in networks.items() if seat == agent or seat[0] == name}
    if not networks:
        raise ValueError(f"{name!r} is played at random or by a script, so there is no network to export")
    if len(distinct := {network: seat for seat, network in reversed(networks.items())}) > 1:
        names = sorted(policy.groups[key].names[column] for key, column in distinct.values())
        raise ValueError(f"a file holds one network, so name the group or agent whose it is, such as {names}")
    ((pilot, member), (key, _)), config = distinct.popitem(), policy._config
    twin = Pilot(pilot.role, pilot.group, _CPU)  # Tracing must leave nothing behind in the user's policy.
    twin.load_state_dict(pilot.state_dict())
    return Graph(twin, policy.groups[key], member, masked=key in config.masked and config.use_masks).eval()


def _name(root: str, path: nested.Path) -> str:
    return ".".join([root, *map(str, path)])


def _mask(heads: Heads, given: Tensors) -> Any:
    return heads.join_masks([given.get(_name("mask", head.path)) for head in heads])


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
