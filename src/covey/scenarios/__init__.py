"""The built-in tasks. They use only the public scenario interface, so each is also an example."""

from covey.scenarios import lbf, mpe, overcooked, rware, smax
from covey.scenarios.balance import Balance
from covey.scenarios.ball_passage import BallPassage
from covey.scenarios.ball_trajectory import BallTrajectory
from covey.scenarios.buzz_wire import BuzzWire
from covey.scenarios.connect_four import ConnectFour
from covey.scenarios.discovery import Discovery
from covey.scenarios.dispersion import Dispersion
from covey.scenarios.dropout import Dropout
from covey.scenarios.family import Family
from covey.scenarios.fleet import Fleet
from covey.scenarios.flocking import Flocking
from covey.scenarios.football import Football
from covey.scenarios.give_way import GiveWay
from covey.scenarios.joint_passage import JointPassage
from covey.scenarios.joint_passage_size import JointPassageSize
from covey.scenarios.maze import Maze
from covey.scenarios.multi_give_way import MultiGiveWay
from covey.scenarios.navigation import Navigation
from covey.scenarios.particles.simple import Simple
from covey.scenarios.particles.simple_adversary import SimpleAdversary
from covey.scenarios.particles.simple_crypto import SimpleCrypto
from covey.scenarios.particles.simple_push import SimplePush
from covey.scenarios.particles.simple_reference import SimpleReference
from covey.scenarios.particles.simple_speaker_listener import SimpleSpeakerListener
from covey.scenarios.particles.simple_spread import SimpleSpread
from covey.scenarios.particles.simple_tag import SimpleTag
from covey.scenarios.particles.simple_world_comm import SimpleWorldComm
from covey.scenarios.passage import Passage
from covey.scenarios.reverse_transport import ReverseTransport
from covey.scenarios.road_traffic import RoadTraffic
from covey.scenarios.sampling import Sampling
from covey.scenarios.transport import Transport
from covey.scenarios.warehouse import Warehouse
from covey.scenarios.wheel import Wheel
from covey.scenarios.wind_flocking import WindFlocking
from covey.sim.scenario import Scenario

BUILT_IN: dict[str, type[Scenario]] = {
    "balance": Balance,
    "ball_passage": BallPassage,
    "ball_trajectory": BallTrajectory,
    "buzz_wire": BuzzWire,
    "connect_four": ConnectFour,
    "discovery": Discovery,
    "dispersion": Dispersion,
    "dropout": Dropout,
    "fleet": Fleet,
    "flocking": Flocking,
    "football": Football,
    "give_way": GiveWay,
    "joint_passage": JointPassage,
    "joint_passage_size": JointPassageSize,
    "maze": Maze,
    "multi_give_way": MultiGiveWay,
    "navigation": Navigation,
    "passage": Passage,
    "reverse_transport": ReverseTransport,
    "road_traffic": RoadTraffic,
    "sampling": Sampling,
    "simple": Simple,
    "simple_adversary": SimpleAdversary,
    "simple_crypto": SimpleCrypto,
    "simple_push": SimplePush,
    "simple_reference": SimpleReference,
    "simple_speaker_listener": SimpleSpeakerListener,
    "simple_spread": SimpleSpread,
    "simple_tag": SimpleTag,
    "simple_world_comm": SimpleWorldComm,
    "transport": Transport,
    "warehouse": Warehouse,
    "wheel": Wheel,
    "wind_flocking": WindFlocking,
}

FAMILIES: dict[str, Family] = {
    # The field's benchmarks.
    "mpe": mpe.FAMILY,
    "lbf": lbf.FAMILY,
    "rware": rware.FAMILY,
    "overcooked": overcooked.FAMILY,
    "smax": smax.FAMILY,
}


def built_in(name: str) -> type[Scenario] | Scenario | None:
    """The class of that name; or for ``family/task``, an object with the task's options."""
    family, slash, task = name.partition("/")
    return FAMILIES[family].find(task) if slash and family in FAMILIES else BUILT_IN.get(name)
