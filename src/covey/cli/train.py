"""``covey train ENV``"""

import argparse
import contextlib
import itertools
import os
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey.api import players
from covey.api.env_resolution import ResolvedEnv, is_safe_name
from covey.api.evaluation import opened_for, usual_num_envs
from covey.api.recording import record
from covey.api.train_options import resolve_keywords
from covey.api.training import train_with
from covey.cli import common, training_flags
from covey.cli.main import Parser
from covey.experiments import config
from covey.parallel import launch
from covey.policy.facade import Policy, mapping_of
from covey.policy.specs import RANDOM
from covey.render import files
from covey.training import evaluation
from covey.training.episode_totals import learning_agents
from covey.training.evaluation import way_of
from covey.training.rival_sides import is_contest
from covey.training.run import Run
from covey.util import options, seeds, shell

_RUNS = Path("runs")
_SCENARIO_EPISODES, _OTHER_EPISODES = 500, 100  # for the closing score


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
    is_new = keywords.get("out") is None  # Then the leader makes a folder, and torchrun's other workers need none.
    env, given = resolve_keywords(keywords | ({"out": _RUNS} if is_new else {}))
    episodes = options.read("episodes", arguments.episodes, int | None, least=1)
    video = arguments.video and files.destination(arguments.video, files.MOVING)
    if launch.torchrun_rank() and given.workers != 1:
        train_with(env, given)
        return
    with _new_folder(env.given) if is_new else contextlib.nullcontext(keywords["out"]) as out:
        try:
            policy = train_with(env, replace(given, out=out))
        except KeyboardInterrupt:
            if (saved := Run(out).saved_steps()) is not None:
                again = f"To resume, repeat the command with {shell.command_line('--out', out)}"
                print(f"Stopped and saved at step {saved:,}. {again}", file=sys.stderr)
            raise
    seed = seeds.derived(given.seed, "summary")
    common.print_results(_scores(policy, env, episodes, seed))
    if video:
        record(policy, env, out=video, seed=seed)
        print(f"Wrote {arguments.video}")
    flags = [] if is_safe_name(env.given) else ["--env", env.given]
    flags += shell.code_flags({each.name: each.code for each in mapping_of(policy).config.own_code(needed=True)})
    print(f"Score it again with: {shell.command_line('covey', 'eval', out, *flags)}")


def _keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    keywords = training_flags.keywords(arguments)
    keywords |= {"sides": common.sides_of(arguments)} if arguments.sides else {}
    policies = {key: _players(str(text)) for key, text in common.key_values(arguments.policies, "--policies").items()}
    return config.with_code(config.overridden(keywords, {"policies": policies}))


def _players(text: str) -> str | list[str]:
    """A list has commas, or brackets. So may a run's folder, as a sweep names it."""
    is_folder = os.path.isdir  # `Path.is_dir` raises an error for a name that is too long.
    if ("," not in text and not text.startswith("[")) or is_folder(text):
        return text
    words, found = text.removeprefix("[").removesuffix("]").split(","), list[str]()
    while words:
        joined = [each.strip() for each in itertools.accumulate(words, "{},{}".format)]
        last = max((i for i, each in enumerate(joined) if i and is_folder(each)), default=0)
        found, words = [*found, joined[last]], words[last + 1 :]
    return [each for each in found if each]


def _scores(policy: Policy, env: ResolvedEnv, episodes: int | None, seed: int) -> dict[str, evaluation.Result]:
    """By their columns' titles."""
    mapping, (_, env) = mapping_of(policy), players.resolve(policy, env, None)
    with opened_for(policy, env, usual_num_envs(_SCENARIO_EPISODES), seed) as batch:
        episodes = episodes or (_SCENARIO_EPISODES if batch.has_snapshots else _OTHER_EPISODES)
        if is_contest(mapping, batch):
            result = evaluation.score(mapping, batch, episodes, seed, opponent=RANDOM)
            return {f"trained, against random, {way_of(result.deterministic)}": result}
        chance = evaluation.score_function(
            batch, lambda _: batch.sample_actions(), episodes, seed, learning_agents(mapping)
        )
        result = evaluation.score(mapping, batch, episodes, seed)
        return {f"trained, {way_of(result.deterministic)}": result, "random": chance}


@contextlib.contextmanager
def _new_folder(env: str) -> Iterator[Path]:
    """Creating it reserves the name, so that runs started in the same second do not meet."""
    stem = re.sub(r"\W+", "-", env.rpartition(":")[2]).strip("-")[:40] + time.strftime("-%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        _RUNS.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (folder := _RUNS / (stem if number == 1 else f"{stem}-{number}")).mkdir()
            break
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()  # Only if nothing was ever written to it.
            _RUNS.rmdir()
