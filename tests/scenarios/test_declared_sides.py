import pytest
import vmas

import covey
from covey.scenarios import BUILT_IN
from tests.adapters.vmas_support import Yard, yard
from tests.support.worlds import scenario

RIVALS = (("adversaries",), ("agents",))
OURS = {
    "connect_four": (("agents_0",), ("agents_1",)),
    "simple_adversary": RIVALS,
    "simple_crypto": (("eve",), ("bob", "alice")),
    "simple_push": RIVALS,
    "simple_speaker_listener": (("speaker", "listener"),),
    "simple_tag": RIVALS,
    "simple_world_comm": (("leader", "adversaries"), ("agents",)),
}
THEIRS = {
    **dict.fromkeys(("simple_adversary", "simple_push", "simple_tag"), (("adversary",), ("agent",))),
    "simple_crypto": (("eve",), ("bob", "alice")),
    "simple_speaker_listener": (("speaker", "listener"),),
    "simple_world_comm": (("lead_adversary", "adversary"), ("agent",)),
    "football": (("agents",),),  # Its opponents are scripted.
    "diff_drive": (("diff_drive", "holo_rot"),),
    "kinematic_bicycle": (("bicycle", "holo_rot"),),
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_scenario_with_several_groups_has_sides(name):
    env = covey.make(name)
    assert env.sides == (OURS[name] if len(env.groups) > 1 else OURS.get(name))


def test_a_scenario_can_split_a_group_and_its_mistakes_are_named():
    def make(*sides):
        def build(world):
            world.set_sides(*sides)
            world.add_agents("agents", 3, covey.Disc())

        return covey.make(scenario(build))

    assert make(["agents_1"]).sides == (("agents_0", "agents_2"), ("agents_1",))
    with pytest.raises(ValueError, match="Did you mean 'agents'"):
        make(["agent"])
    with pytest.raises(ValueError, match="each side must be a list"):
        make("agents")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios])
def test_every_vmas_scenario_with_several_groups_has_sides(name):
    env = covey.make(f"vmas:{name}")
    assert env.sides == (THEIRS[name] if len(env.groups) > 1 else THEIRS.get(name))


def test_vmas_sides_follow_the_agents_however_they_are_grouped():
    match = {"ai_red_agents": False, "n_blue_agents": 2, "n_red_agents": 2}
    assert covey.make("vmas:football", **match).sides == (("agent_blue",), ("agent_red",))
    together = {"all": ["agent_red_0", "agent_blue_0", "agent_blue_1", "agent_red_1"]}
    assert covey.make("vmas:football", **match, groups=together).sides == (("all_0", "all_3"), ("all_1", "all_2"))
    apart = {"a": ["agent_0"], "b": ["agent_1"]}
    assert covey.make("vmas:give_way", groups=apart).sides == (("a", "b"),)


@pytest.mark.parametrize(("flagged", "expected"), [((), None), ((1,), (("a",), ("b",))), ((0, 1), None)])
def test_a_users_vmas_scenario_has_sides_if_some_of_its_agents_are_adversaries(flagged, expected):
    def agent(name, **keywords):
        return Yard.agent_kind(name, adversary=int(name[-1]) in flagged, **keywords)

    groups = {"a": ["robot_0"], "b": ["robot_1"]}
    assert covey.make(yard(agent_kind=staticmethod(agent)), groups=groups).sides == expected
