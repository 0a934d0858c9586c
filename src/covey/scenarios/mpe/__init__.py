"""The multi-particle tasks of Lowe et al. (2017) and their successors, with the rules that they have in mpe2 1.2."""

from covey.scenarios.family import Family
from covey.scenarios.mpe.formations import MpeFormation, MpeLine
from covey.scenarios.mpe.goals import MpeAdversary, MpePush
from covey.scenarios.mpe.pursuit import MpeTag, MpeWorldComm
from covey.scenarios.mpe.speech import MpeCrypto, MpeReference, MpeSpeakerListener
from covey.scenarios.mpe.spread import MpeSimple, MpeSpread
from covey.scenarios.mpe.treasure import MpeTreasure
from covey.sim import Scenario

TASKS: dict[str, type[Scenario]] = {
    "collect_treasure": MpeTreasure,
    "simple": MpeSimple,
    "simple_adversary": MpeAdversary,
    "simple_crypto": MpeCrypto,
    "simple_formation": MpeFormation,
    "simple_line": MpeLine,
    "simple_push": MpePush,
    "simple_reference": MpeReference,
    "simple_speaker_listener": MpeSpeakerListener,
    "simple_spread": MpeSpread,
    "simple_tag": MpeTag,
    "simple_world_comm": MpeWorldComm,
}


def find(task: str) -> Scenario | None:
    return TASKS[task]() if task in TASKS else None


FAMILY = Family("Particles that cover landmarks, chase each other and speak, by mpe2's rules.", tuple(TASKS), find)
