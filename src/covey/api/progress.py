"""Showing a run's settings and progress: a live bar on a terminal, and occasional lines anywhere else."""

import functools
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from covey.connectors.shaping import RewardApproach
from covey.core.infos import TEAM_RETURN
from covey.training.metrics import Row
from covey.training.rival_sides import declared_sides
from covey.training.run import Run
from covey.training.trainer import Trainer
from covey.util import options

DESCRIPTION = TextColumn("{task.description}", markup=False)

_SECONDS_PER_LINE = 2.0


class PlainConsole(Console):
    """Names come from users, so nothing printed is read as markup, or as an order to the terminal."""

    def __init__(self, *, quiet: bool = False) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, quiet=quiet)

    def say(self, line: str, style: str | None = None) -> None:
        """Print it unbroken, however long it is."""
        self.print(line, style=style, soft_wrap=True)

    def render_str(self, text: str, **keywords: Any) -> Text:
        return super().render_str(options.printable(text), **keywords)


def progress_bar(console: Console, *columns: ProgressColumn) -> Progress:
    """It is shown only on a terminal, and leaves nothing behind."""
    hidden = console.quiet or not console.is_terminal
    return Progress(BarColumn(20), *columns, console=console, transient=True, refresh_per_second=5, disable=hidden)


class ProgressDisplay(AbstractContextManager["ProgressDisplay"]):
    def __init__(
        self, trainer: Trainer, devices: Sequence[str], run: Run | None, source: str | None, notes: Sequence[str]
    ) -> None:
        """`source` is where the settings that were not given come from, if not from the defaults."""
        self._config, self._run, self._console = trainer.config, run, PlainConsole()
        self._preamble = list(_preamble(trainer, devices, source, notes))
        self._bar = progress_bar(self._console, DESCRIPTION, TimeRemainingColumn(compact=True))
        self._task = self._bar.add_task("", total=trainer.config.steps)
        self._evaluated = self._latest = ""  # The latter is not yet printed.
        self._printed_at = time.monotonic()
        trainer.compilation.say = functools.partial(self._console.say, style="dim")

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        if self._latest:
            self._console.say(self._latest)

    def start(self, steps: int, *, finished: bool) -> None:
        config, say = self._config, self._console.say
        teams = ", ".join(f"{group.size} {name}" for name, group in config.groups.items())
        size = f"{config.steps:,} steps over {config.num_envs:,} envs, seed {config.seed}"
        say(f"Training {config.env} ({teams}) with {config.algo_spec.label}: {size}", style="bold")
        for line in self._preamble:  # Only the long list of settings is wrapped, at its spaces.
            self._console.print(line, style="dim", soft_wrap=not line.startswith("Settings"))
        if self._run is not None:
            state = "Already finished in" if finished else f"Resuming at {steps:,} steps in"
            say(f"{state if steps else 'Saving to'} {self._run.path}")
        self._bar.update(self._task, completed=steps)
        self._bar.start()

    def report(self, row: Row) -> None:
        parts = [f"{row['steps']:>{len(f'{self._config.steps:,}')},} steps", f"{row['seconds']:.1f} s"]
        if row["return_mean"] is not None and "self_play" not in self._config.plan:  # Its sides' returns cancel.
            parts.append(f"return {row['return_mean']:.2f}")
        if (team := row.get(f"info/{TEAM_RETURN}")) is not None:
            parts.append(f"team return {team:z.2f}")
        if row.get("success_rate") is not None:
            parts.append(f"success {row['success_rate']:.0%}")
        if "eval/rating" in row:
            rating = f"rating {row['eval/rating']:.0f} (best {row['eval/best_rating']:.0f})"
            self._evaluated = f"  {rating}  eval {row['eval/return_mean']:.2f}"
        elif "eval/return_mean" in row:
            self._evaluated = f"  eval {row['eval/return_mean']:.2f} (best {row['eval/best_return']:.2f})"
        self._latest = "  ".join(parts) + self._evaluated
        self._bar.update(self._task, completed=row["steps"], description=self._latest)
        if not self._console.is_terminal and time.monotonic() > self._printed_at + _SECONDS_PER_LINE:
            self._console.say(self._latest)
            self._latest, self._printed_at = "", time.monotonic()


def _preamble(trainer: Trainer, devices: Sequence[str], source: str | None, notes: Sequence[str]) -> Iterator[str]:
    """A line for each thing that a user should know of a run as it starts. `devices` are its workers'."""
    config = trainer.config
    settings = " ".join(f"{k}={format_value(v)}" for k, v in sorted(options.values(config.algo).items()))
    yield f"Settings{f', from {source}' if source else ''}: {settings}"
    if connectors := {each.name: None for spec in config.policies.values() if spec.learns for each in spec.connectors}:
        yield f"Connectors: {', '.join(connectors)}"
    if shaping := [name for name in connectors if name == RewardApproach.__name__]:
        yield f"Reward shaping: {', '.join(shaping)}. Every return shown is the env's own"
    yield from notes
    knows_sides = declared_sides(config, trainer.env) is not None
    if knows_sides and config.sides and (len(config.sides) > 1 or len(config.groups) > 1):
        yield f"Sides: {' | '.join(', '.join(side) for side in config.sides)}"
    if "curriculum" in config.plan:
        yield "Curriculum: it sets the training envs' options. Evaluations keep those of env_args"
    masks = {name: trainer.env.mask_sources.get(name, "the env") for name in config.masked}
    masks |= dict.fromkeys(trainer.masked_by_connectors, "a connector")
    listed = ", ".join(f"{name} from {origin}" for name, origin in masks.items()) or "none"
    yield f"Action masks: {listed}{'' if config.use_masks else ' (hidden from the policy)'}"
    yield from dict.fromkeys(each for own in trainer.mapping.learning.values() for each in own.readings())
    if config.workers > 1:
        each = ", ".join(f"{rank} on {device}" for rank, device in enumerate(devices))
        yield f"Workers, with {config.num_envs // config.workers:,} envs each: {each}"


def format_value(value: object) -> str:
    """As it would be typed on the command line."""
    if isinstance(value, options.Schedule):
        return ",".join(f"{steps}:{each}" for steps, each in value)
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
