"""Showing a run's settings and progress: a live bar on a terminal, and occasional lines anywhere else."""

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from covey.connectors.shaping import SHAPING
from covey.training.metrics import Row
from covey.training.rival_sides import declared_sides
from covey.training.run import Run
from covey.training.trainer import Trainer
from covey.util import options

_SECONDS_PER_LINE = 2.0


class PlainConsole(Console):
    """Names come from users, so nothing printed is read as markup, or as an order to the terminal."""

    def __init__(self) -> None:
        super().__init__(markup=False, highlight=False, emoji=False)

    def render_str(self, text: str, **keywords: Any) -> Text:
        return super().render_str(options.printable(text), **keywords)


class ProgressDisplay:
    def __init__(
        self,
        trainer: Trainer,
        mask_sources: Mapping[str, str],
        places: Sequence[str],
        run: Run | None,
        source: str | None,
        notes: Sequence[str],
    ) -> None:
        """`source` is where the settings that were not given come from, if not from the defaults."""
        self._config = config = trainer.config
        self._masks = {name: mask_sources.get(name, "the env") for name in config.masked}
        self._masks |= dict.fromkeys(trainer.masked_by_connectors, "a connector")
        self._readings = dict.fromkeys(each for own in trainer.mapping.learning.values() for each in own.readings())
        self._evaluated, self._knows_sides = "", declared_sides(config, trainer.env) is not None
        self._places, self._run = places, run
        self._source, self._notes = source, notes
        self._console = PlainConsole()
        self._bar = Progress(
            BarColumn(20),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(compact=True),
            console=self._console,
            transient=True,
            refresh_per_second=5,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=config.steps)
        self._latest = ""  # not yet printed
        self._printed_at = time.monotonic()
        trainer.compilation.say = functools.partial(self._console.print, style="dim", soft_wrap=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        if self._latest:
            self._console.print(self._latest, soft_wrap=True)

    def start(self, steps: int, *, finished: bool) -> None:
        config, say = self._config, self._console.print
        teams = ", ".join(f"{group.size} {name}" for name, group in config.groups.items())
        say(
            f"Training {config.env} ({teams}) with {config.algo_spec.label}: "
            f"{config.steps:,} steps over {config.num_envs:,} envs, seed {config.seed}",
            style="bold",
            soft_wrap=True,
        )
        settings = " ".join(f"{k}={format_value(v)}" for k, v in sorted(options.values(config.algo).items()))
        say(f"Settings{f', from {self._source}' if self._source else ''}: {settings}", style="dim")
        if connectors := [each.name for spec in config.policies.values() if spec.learns for each in spec.connectors]:
            say(f"Connectors: {', '.join(dict.fromkeys(connectors))}", style="dim")
        if shaping := [name for name in dict.fromkeys(connectors) if name in SHAPING]:
            say(f"Reward shaping: {', '.join(shaping)}. Every return shown is the env's own", style="dim")
        for note in self._notes:
            say(note, style="dim", soft_wrap=True)
        if self._knows_sides and config.sides and (len(config.sides) > 1 or len(config.groups) > 1):
            say(f"Sides: {' | '.join(', '.join(side) for side in config.sides)}", style="dim", soft_wrap=True)
        if "curriculum" in config.plan:
            say("Curriculum: it sets the training envs' options. Evaluations keep those of env_args", style="dim")
        masks = ", ".join(f"{name} from {source}" for name, source in self._masks.items()) or "none"
        say(f"Action masks: {masks}{'' if config.use_masks else ' (hidden from the policy)'}", style="dim")
        for reading in self._readings:
            say(reading, style="dim", soft_wrap=True)
        if config.workers > 1:
            each = ", ".join(f"{rank} on {place}" for rank, place in enumerate(self._places))
            say(f"Workers, with {config.num_envs // config.workers:,} envs each: {each}", style="dim")
        if self._run is not None:
            state = "Already finished in" if finished else f"Resuming at {steps:,} steps in"
            say(f"{state if steps else 'Saving to'} {self._run.path}", soft_wrap=True)
        self._bar.update(self._task, completed=steps)
        self._bar.start()

    def report(self, row: Row) -> None:
        parts = [f"{row['steps']:>{len(f'{self._config.steps:,}')},} steps", f"{row['seconds']:.1f} s"]
        if row["return_mean"] is not None and "self_play" not in self._config.plan:  # Its sides' returns cancel.
            parts.append(f"return {row['return_mean']:.2f}")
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
            self._console.print(self._latest, soft_wrap=True)
            self._latest, self._printed_at = "", time.monotonic()


def format_value(value: object) -> str:
    """As it would be typed on the command line."""
    if isinstance(value, options.Schedule):
        return ",".join(f"{steps}:{each}" for steps, each in value)
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
