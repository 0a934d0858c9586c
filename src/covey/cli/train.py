"""``covey train ENV``"""

import argparse
import contextlib
import itertools
import re
import sys
import time
from pathlib import Path

from covey.algos import ALGORITHMS
from covey.api import envs, players
from covey.api.choices import ALGO_HELP
from covey.api.code import load_reference
from covey.api.evaluation import USUAL_NUM_ENVS
from covey.api.recording import record
from covey.api.training import train
from covey.cli import common
from covey.core import options
from covey.core.env import Env
from covey.parallel import launch
from covey.policy.facade import mapping_of
from covey.policy.mapping import PolicyMapping
from covey.policy.specs import RANDOM
from covey.render import files
from covey.training import evaluation
from covey.training.contests import is_contest
from covey.training.episodes import learning_agents
from covey.training.run import Run

_SETTINGS = {name: field for kind in ALGORITHMS.values() for name, field in options.fields(kind).items()}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "What is left out comes from the run that is resumed, or the preset. 500000, 5e5, 500_000 and 500k are alike."
    )
    parser.add_argument("env", metavar="ENV", help=common.ENV_HELP)
    parser.add_argument("--algo", metavar="A", help=ALGO_HELP)
    parser.add_argument("--steps", metavar="N", help="env steps in total")
    parser.add_argument("--seed", metavar="S", default=0, help="default 0")
    parser.add_argument("--out", metavar="DIR", help="by default a new folder in runs/; repeat it to resume")
    common.add_env_flags(parser)
    parser.add_argument("--episodes", metavar="N", help="for the closing score; default 500, or 100 if not a scenario")
    parser.add_argument("--checkpoint-seconds", metavar="X", default=5.0, help="how often to save; default 5")
    parser.add_argument("--video", metavar="FILE", help="end by recording the policy, to an .mp4 or .gif")
    parser.add_argument("--no-mask", action="store_true", help="hide the masks, and count the illegal actions")
    parser.add_argument("--init-from", metavar="RUN", help="start from another run's weights")
    parser.add_argument("--eval-every", metavar="N", help="evaluate after this many steps, and keep the best weights")
    parser.add_argument("--eval-episodes", metavar="N", default=100, help="for each such evaluation; default 100")
    parser.add_argument("--target-return", metavar="X", help="stop once an evaluation reaches this")
    parser.add_argument("--curriculum", metavar="FILE.py:Name", help="a function that sets the scenario's options")
    parser.add_argument("--self-play", metavar="pool", help="play some games against earlier snapshots, and rate them")
    parser.add_argument("--pool-share", metavar="X", default=0.5, help="the share of such games; default 0.5")
    parser.add_argument("--keep-snapshots", action="store_true", help="save the policy at each evaluation")
    parser.add_argument("--eval-opponent", metavar="RUN", help=f"in those evaluations: {common.OPPONENT_HELP}")
    parser.add_argument(
        "--compile", nargs="?", const="true", default="auto", metavar="WHEN", help="auto (the default), true or false"
    )
    parser.add_argument("--deterministic-kernels", action="store_true", help="on a GPU, use only those")
    parser.add_argument("--workers", metavar="N", help="processes that share the envs and the learning")
    parser.add_argument("--ray", metavar="ADDRESS", help="run the workers on this Ray cluster, such as auto")
    parser.add_argument("--wandb", metavar="PROJECT", help="log metrics and videos to Weights & Biases")
    parser.add_argument(
        "--policies",
        nargs="+",
        action="extend",
        default=[],
        metavar="AGENT=NAME",
        help="for a group or agent, the name of the policy that learns it; or random, heuristic or a run's path",
    )
    common.add_sides(parser)
    group = parser.add_argument_group("algorithm settings", "A schedule is STEPS:VALUE,... such as 0:1e-3,100k:1e-4")
    group.add_argument(
        "--algo-args", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="any, such as your own's"
    )
    for name, field in _SETTINGS.items():
        bare = {"nargs": "?", "const": "true", "metavar": "BOOL"} if field.type is bool else {"metavar": "X"}
        group.add_argument(f"--{name.replace('_', '-')}", help=_help(name), **bare)  # type: ignore[arg-type]


def _help(setting: str) -> str:
    """What it means, and to which algorithms."""
    users: dict[str, list[str]] = {}
    for name, kind in ALGORITHMS.items():
        if setting in (fields := options.fields(kind)):
            users.setdefault(fields[setting].metadata["doc"], []).append(name)
    return "; ".join(doc if names == [*ALGORITHMS] else f"{', '.join(names)}: {doc}" for doc, names in users.items())


def run(arguments: argparse.Namespace) -> None:
    env_args = common.key_values(arguments.env_args)
    episodes = options.read("episodes", arguments.episodes, int | None, least=1)
    seed = options.read_seed(arguments.seed)
    video = arguments.video and files.destination(arguments.video, files.MOVING)
    leads = not launch.torchrun_rank() or options.read("workers", arguments.workers, int | None) == 1
    out = _new_folder(arguments.env) if arguments.out is None and leads else arguments.out
    flagged = [f"{name}={value}" for name in _SETTINGS if (value := getattr(arguments, name)) is not None]
    try:
        policy = train(
            arguments.env,
            arguments.algo,
            steps=arguments.steps,
            seed=seed,
            num_envs=arguments.num_envs,
            out=out,
            env_args=env_args,
            algo_args=common.key_values(flagged + arguments.algo_args, "--algo-args"),
            sides=common.sides_of(arguments),
            policies={key: str(name) for key, name in common.key_values(arguments.policies, "--policies").items()},
            use_masks=not arguments.no_mask,
            init_from=arguments.init_from,
            eval_every=arguments.eval_every,
            eval_episodes=arguments.eval_episodes,
            target_return=arguments.target_return,
            eval_opponent=arguments.eval_opponent,
            curriculum=arguments.curriculum and load_reference(arguments.curriculum),
            self_play=arguments.self_play,
            pool_share=arguments.pool_share,
            keep_snapshots=arguments.keep_snapshots,
            compile=arguments.compile,
            deterministic_kernels=arguments.deterministic_kernels,
            device=arguments.device,
            workers=arguments.workers,
            ray=arguments.ray,
            wandb=arguments.wandb,
            checkpoint_seconds=arguments.checkpoint_seconds,
        )
    except KeyboardInterrupt:
        if leads and (saved := Run(out).saved_steps()) is not None:
            again = common.command_line("--out", out)
            print(f"Stopped and saved at step {saved:,}. To resume, repeat the command with {again}", file=sys.stderr)
        raise
    finally:
        if arguments.out is None and leads:
            with contextlib.suppress(OSError):
                Path(out).rmdir()  # Only if nothing was ever written to it.
                Path(out).parent.rmdir()
    if not leads:
        return
    _, _, used = players.resolve(policy, arguments.env, env_args)
    with envs.opened(
        arguments.env,
        used,
        num_envs=None,
        usual_num_envs=(500, USUAL_NUM_ENVS[1]),
        seed=seed,
        device=policy.device,
        eager=not mapping_of(policy).config.compiled,
    ) as env:
        common.print_results(
            _scores(mapping_of(policy), env, episodes or (500 if env.has_snapshots else 100), seed ^ 1)
        )
    if video:
        record(policy, arguments.env, out=video, env_args=env_args, seed=seed ^ 1)
        print(f"Wrote {arguments.video}")
    own_code = [] if envs.is_safe_name(arguments.env) else ["--env", arguments.env]
    own_code += [
        word
        for each in mapping_of(policy).config.own_code(needed=True)
        for word in ("--code", f"{each.name}={each.code}")
    ]
    print(f"Score it again with: {common.command_line('covey', 'eval', out, *own_code)}")


def _scores(policy: PolicyMapping, env: Env, episodes: int, seed: int) -> dict[str, evaluation.Result]:
    if is_contest(policy, env):
        return {"trained, against random": evaluation.score(policy, env, episodes, seed, opponent=RANDOM)}
    chance = evaluation.play(env, lambda _: env.sample_actions(), episodes, seed, learning_agents(policy))
    return {"trained": evaluation.score(policy, env, episodes, seed), "random": evaluation.summarize(env, *chance)}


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
