"""``covey train ENV``"""

import argparse
import contextlib
import itertools
import re
import sys
import time
from pathlib import Path
from typing import Any

from covey.api import players
from covey.api.env_resolution import is_safe_name
from covey.api.evaluation import USUAL_NUM_ENVS, opened_for
from covey.api.recording import record
from covey.api.training import train
from covey.cli import common, training_flags
from covey.cli.main import Parser
from covey.core.env import Env
from covey.experiments import config
from covey.parallel import launch
from covey.policy.facade import mapping_of
from covey.policy.mapping import PolicyMapping
from covey.policy.specs import RANDOM
from covey.render import files
from covey.training import evaluation
from covey.training.episode_totals import learning_agents
from covey.training.rival_sides import is_contest
from covey.training.run import Run
from covey.util import options, seeds

_KEYWORDS = ["out", "checkpoint_seconds", "use_masks", "init_from", "eval_every", "eval_episodes", "eval_opponent"]
_KEYWORDS += ["target_return", "curriculum", "self_play", "pool_share", "keep_snapshots", "compile"]
_KEYWORDS += ["deterministic_kernels", "workers", "ray", "wandb"]


def configure(parser: Parser) -> None:
    parser.epilog = (
        "What is left out comes from the run that is resumed, or from the preset. For the algorithm's own flags, "
        "such as --lr, and those for self-play, workers and the rest: covey list ALGO"
    )
    training_flags.add_basics(parser)
    parser.add_argument("--out", metavar="DIR", help="default: a new folder in runs/. Repeat it to resume")
    parser.add_argument("--eval-every", metavar="N", help="evaluate every N steps, and keep the best weights")
    parser.add_argument("--video", metavar="FILE", help="end by recording the policy, to an .mp4 or .gif")
    training_flags.add_further(parser.add_unlisted_group())


def run(arguments: argparse.Namespace) -> None:
    keywords = _keywords(arguments)
    name, env_args, seed = keywords["env"], keywords.get("env_args"), options.read_seed(keywords.get("seed", 0))
    episodes = options.read("episodes", arguments.episodes, int | None, least=1)
    video = arguments.video and files.destination(arguments.video, files.MOVING)
    leads = not launch.torchrun_rank() or options.read("workers", keywords.get("workers"), int | None) == 1
    is_new = keywords.get("out") is None and leads
    out: Any = _new_folder(name) if is_new else keywords.get("out")
    try:
        policy = train(**keywords | {"out": out})
    except KeyboardInterrupt:
        if leads and (saved := Run(out).saved_steps()) is not None:
            again = common.command_line("--out", out)
            print(f"Stopped and saved at step {saved:,}. To resume, repeat the command with {again}", file=sys.stderr)
        raise
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                Path(out).rmdir()  # Only if nothing was ever written to it.
                Path(out).parent.rmdir()
    if not leads:
        return
    seed = seeds.derived(seed, "summary")
    _, used = players.resolve(policy, name, env_args)
    with opened_for(policy, used, (500, USUAL_NUM_ENVS[1]), seed) as env:
        common.print_results(_scores(mapping_of(policy), env, episodes or (500 if env.has_snapshots else 100), seed))
    if video:
        record(policy, name, out=video, env_args=env_args, seed=seed)
        print(f"Wrote {arguments.video}")
    own_code = [] if is_safe_name(name) else ["--env", name]
    own_code += [
        word
        for each in mapping_of(policy).config.own_code(needed=True)
        for word in ("--code", f"{each.name}={each.code}")
    ]
    print(f"Score it again with: {common.command_line('covey', 'eval', out, *own_code)}")


def _keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    keywords = training_flags.keywords(arguments, _KEYWORDS)
    config.require_one_run(keywords)
    keywords = config.with_code(keywords | ({"sides": common.sides_of(arguments)} if arguments.sides else {}))
    policies = {key: str(name) for key, name in common.key_values(arguments.policies, "--policies").items()}
    return config.overridden(keywords, {"policies": policies})


def _scores(policy: PolicyMapping, env: Env, episodes: int, seed: int) -> dict[str, evaluation.Result]:
    if is_contest(policy, env):
        result = evaluation.score(policy, env, episodes, seed, opponent=RANDOM)
        return {f"trained, against random, {evaluation.way_of(result.deterministic)}": result}
    chance = evaluation.play(env, lambda _: env.sample_actions(), episodes, seed, learning_agents(policy))
    result = evaluation.score(policy, env, episodes, seed)
    return {f"trained, {evaluation.way_of(result.deterministic)}": result, "random": evaluation.summarize(env, *chance)}


def _new_folder(env: str) -> Path:
    """Creating it reserves the name, so that runs started in the same second do not meet."""
    stem = re.sub(r"\W+", "-", env.rpartition(":")[2]).strip("-")[:40] + time.strftime("-%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        folder = Path("runs", stem if number == 1 else f"{stem}-{number}")
        folder.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder
    raise AssertionError("unreachable")
