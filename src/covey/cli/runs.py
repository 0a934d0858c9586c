"""Opening a run from the command line, with whatever code of the user's it needs."""

import argparse
from pathlib import Path
from typing import Any

from covey.api import opponents, players
from covey.api.code import load_reference
from covey.api.env_resolution import ResolvedEnv, is_safe_name, resolve_env
from covey.api.loading import load
from covey.api.trained_on import env_for
from covey.cli import common
from covey.policy.facade import Policy
from covey.policy.specs import HEURISTIC, RANDOM
from covey.scenarios import FAMILIES, built_in
from covey.training import saved_paths
from covey.training.run import Run
from covey.util import shell


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    meaning = f"for a run: {common.ENV_HELP}; by default the one it was trained on"
    parser.add_argument("--env", metavar="ENV", help=meaning)
    add_policy_flags(parser)


def add_deterministic(parser: argparse.ArgumentParser) -> None:
    meaning = "true for greedy actions, false for sampled ones; by default, the better on other episodes"
    parser.add_argument("--deterministic", metavar="BOOL", nargs="?", const=True, help=meaning)


def add_policy_flags(parser: argparse.ArgumentParser) -> None:
    common.add_code(parser, "algorithm, connectors, encoders and scripted opponents")
    parser.add_argument("--last", action="store_true", help="take the last weights, even if earlier ones did better")


def open_run(command: str, arguments: argparse.Namespace, *more: str) -> tuple[Policy, ResolvedEnv]:
    policy = open_policy(command, arguments, *more)
    return policy, env_for(policy, arguments.env or None, common.key_values(arguments.env_args))


def open_policy(command: str, arguments: argparse.Namespace, *more: str) -> Policy:
    """`more` are words that the command cannot do without. If it has ``--env``, the user's own must be named there."""
    given = common.key_values(arguments.code, "--code")
    config = (run := Run(arguments.run)).config()
    needed = {
        each.name: each.code if each.class_is_enough else "FILE.py:function_that_makes_it"
        for each in config.own_code(needed=True)
    }
    env = (arguments.env or saved_paths.from_here(config.env, run.started_in())) if "env" in arguments else None
    flags = [] if env is None or is_safe_name(env) else ["--env", env]
    if needed.keys() - given.keys() or (flags and not arguments.env):
        line = shell.command_line("covey", command, arguments.run, *more, *flags, *shell.code_flags(needed | given))
        raise ValueError(f"this run uses your own code, which is imported only if you name it: {line}")
    own = {each.name for each in config.own_code()}
    shared = getattr(arguments, "opponent", None) is not None  # Other names may be the opponent's.
    code = {name: load_reference(where) for name, where in given.items() if name in own or not shared}
    return load(arguments.run, code=code, best=not arguments.last, device=getattr(arguments, "device", None) or "cpu")


def open_opponent(choice: str | None, arguments: argparse.Namespace) -> Any:
    """A run is given the names in ``--code`` that it knows."""
    if choice is None or not players.is_run(choice) or not Run(choice).begun:
        return opponents.loaded(choice)
    given, config = common.key_values(arguments.code, "--code"), Run(choice).config()
    if missing := {each.name: each.code for each in config.own_code(needed=True) if each.name not in given}:
        flags = shell.command_line(*shell.code_flags(missing))
        raise ValueError(f"{choice} uses your own code, which is imported only if you name it: add {flags}")
    code = {each.name: load_reference(given[each.name]) for each in config.own_code() if each.name in given}
    last = arguments.last and "players" in arguments  # Otherwise that flag is about the run that is being judged.
    return load(choice, code=code, best=not last, device=getattr(arguments, "device", None) or "cpu")


def add_subject(parser: argparse.ArgumentParser) -> None:
    """The arguments of a command that shows a run or an env."""
    parser.add_argument("run", metavar="RUN_OR_ENV", help=f"the folder that covey train wrote, or {common.ENV_HELP}")
    stock = [RANDOM, HEURISTIC]
    parser.add_argument("--policy", choices=stock, metavar="PLAYER", help=f"for an env: {' or '.join(stock)}")
    parser.add_argument("--opponent", metavar="RUN", help=f"{common.OPPONENT_HELP}, to play the other sides")
    parser.add_argument("--side", metavar="AGENT", help="a group or agent on the side that faces it")
    parser.add_argument("--seed", metavar="SEED", default=0, help="default 0")
    common.add_env_args(parser)
    add_run_flags(parser)
    parser.add_argument("--size", metavar="PIXELS", default=512, help="of the longer side; default 512")
    parser.add_argument("--view", metavar="METRES", nargs="+", help="in metres: LOW HIGH, or LEFT RIGHT BOTTOM TOP")
    parser.add_argument("--follow", metavar="BODY", help="keep this body in the middle, such as agents_0")
    parser.add_argument("--trail", metavar="STEPS", help="the length of trails; default 20")
    parser.add_argument("--fps", metavar="FPS", help="steps per second")


def open_subject(command: str, arguments: argparse.Namespace, *more: str) -> tuple[Any, ResolvedEnv]:
    """As `open_run`. For an env, the policy is that of ``--policy``, which may be None."""
    name = arguments.run
    is_folder = (Path(name).is_dir() and not built_in(name)) or (Path(name) / "config.json").exists()
    is_task = name.partition("/")[0] in FAMILIES
    if is_folder or not (":" in name or name.endswith(".py") or name.isidentifier() or is_task):
        if arguments.policy:
            raise ValueError("--policy is for an env: a run has its own")
        return open_run(command, arguments, *more)
    if arguments.env or (arguments.code and not arguments.opponent) or arguments.last:
        raise ValueError(f"--env, --code and --last are for a run, but there is none in {name}")
    return arguments.policy, resolve_env(name, common.key_values(arguments.env_args))


def shot_of(arguments: argparse.Namespace) -> dict[str, Any]:
    view = arguments.view and " ".join(arguments.view).replace(",", " ").split()
    view = (view[:2], view[2:]) if view and len(view) == 4 else view
    return common.keywords(arguments, "size", "follow", "trail") | {"view": view}
