"""Pointing out comparisons in which one method had an advantage."""

from collections.abc import Callable, Iterator, Sequence

from covey.api.evaluator_setup import evaluates
from covey.connectors.shaping import SHAPING
from covey.core.step import heads_of
from covey.experiments.gathering import Trained
from covey.experiments.grouping import Condition
from covey.experiments.tasks import split
from covey.policy.specs import PolicySpec


def unfair(conditions: Sequence[Condition]) -> Iterator[str]:
    """A sentence for each task and respect in which its methods were not treated alike."""
    for rivals in split(conditions, lambda each: each.task):
        for problem, describe in _RESPECTS.items():
            known = [each for each in rivals if describe(each.runs[0])]
            if len(parts := split(known, lambda each: describe(each.runs[0]))) > 1:  # noqa: B023
                sides = [f"{describe(part[0].runs[0])} for {_listed([each.method for each in part])}" for part in parts]
                yield f"On {rivals[0].task}, the methods had {problem}: {'; '.join(sides)}"
        for each in rivals:
            if (fewest := min(run.steps for run in each.runs)) < each.config.steps:
                yield f"On {each.task}, {each.method} had unequal steps: it stopped after as few as {fewest:,}"
            if edited := _edited(each.runs):
                yield f"On {each.task}, the seeds of {each.method} are pooled, but they differ in {edited[0]}"


def _listed(names: Sequence[str]) -> str:
    return (" and " if len(names) == 2 or any("," in name for name in names) else ", ").join(names)


def _edited(runs: Sequence[Trained]) -> list[str]:
    """The user's code that was not the same for all. That of the env is, since they are on one task."""
    saved = [each.provenance for each in runs]
    names = dict.fromkeys(name for each in saved for name in each if name[0] != "|" and " in the env" not in name)
    return [name.partition("|")[0] for name in names if len({each[name] for each in saved if name in each}) > 1]


def _preset(trained: Trained) -> str:
    if (preset := trained.config.plan.get("preset")) is None:
        return ""  # An older run does not say.
    return {"default": "a tuned preset", "best": "the best preset"}[preset["name"]] if preset.get("tuned") else "none"


def _actions(trained: Trained) -> str:
    heads = [head for group in trained.config.groups.values() for head in heads_of(group)]
    return " and ".join(sorted({"discrete" if head.box is None else "continuous" for head in heads}))


def _shaping(trained: Trained) -> str:
    used = [each.name for spec in trained.config.policies.values() if spec.learns for each in spec.connectors]
    return " and ".join(sorted({*used} & {*SHAPING})) or "none"


def _opponents(trained: Trained) -> str:
    def name(spec: PolicySpec) -> str:
        return (
            "a saved policy" if spec.frozen else spec.script.name if spec.script else "the heuristic" * spec.heuristic
        )

    names = {name(spec) or "random" for spec in trained.config.policies.values() if not spec.learns}
    return " and ".join(sorted(names | ({"random"} if trained.scores.contest else set()))) or "none"


def _choice(trained: Trained) -> str:
    return "the best of several evaluations" if evaluates(trained.config.plan) else "the last weights"


_RESPECTS: dict[str, Callable[[Trained], str]] = {
    "unequal steps": lambda trained: f"{trained.config.steps:,}",
    "different presets": _preset,
    "different kinds of action": _actions,
    "different reward shaping": _shaping,
    "different curricula": lambda trained: trained.config.plan.get("curriculum", "none"),
    "different opponents": _opponents,
    "different starts": lambda trained: "trained weights" if trained.config.plan.get("init_from") else "new weights",
    "their weights chosen differently": _choice,
}
