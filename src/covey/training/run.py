"""A run directory. It is only data, JSON and safetensors; docs/runs.md describes the format."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor

from covey.core import files, options, references
from covey.core.nested import Tensors
from covey.policy.config import FORMAT, RunConfig, differences, fingerprint
from covey.policy.specs import WrongCodeError
from covey.training import format1
from covey.training.metrics import FILE as METRICS

_CONFIG = "config.json"
_LOCK = ".lock"
_KEPT_CHECKPOINTS = 2


class Run:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or path == "":
            raise ValueError(f"a run is the path of a folder, got {path!r}")
        self.path = Path(path).expanduser()

    def config(self, code: Mapping[str, Any] | None = None) -> RunConfig:
        data = self._config_json()
        try:
            return RunConfig.from_json(format1.config(data) if data["format"] == 1 else data, code or {})
        except WrongCodeError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, AssertionError) as error:
            detail = f"it lacks {error}" if type(error) is KeyError else error
            raise ValueError(f"{self.path / _CONFIG} is damaged: {detail}") from None

    @property
    def begun(self) -> bool:
        return (self.path / _CONFIG).is_file()

    def checkpoints(self) -> list[Path]:
        """Oldest first. A copy under any other name is the user's own: it is neither read nor deleted."""
        return sorted((self.path / "checkpoints").glob(f"step-{'[0-9]' * 12}.safetensors"))

    def read_checkpoint(self, *, with_replay: bool = False) -> Tensors:
        """The newest one, in today's format. Unless `with_replay`, its replay buffers may be in their old form."""
        if not (paths := self.checkpoints()):
            raise ValueError(f"{self.path} has no checkpoint")
        try:
            tensors, notes = files.read_tensors(paths[-1])
        except ValueError as error:
            advice = f". Delete it to go back to {paths[-2].name}" if len(paths) > 1 else ""
            raise ValueError(f"{paths[-1]} is damaged ({error}){advice}") from None
        if notes.get("config") != fingerprint(self._config_json()):
            raise ValueError(f"{paths[-1]} does not belong with {_CONFIG}: one was edited, damaged or replaced")
        if (version := options.read("its format", notes.get("format", 1), int)) > FORMAT:
            raise ValueError(f"{paths[-1]} has format {version}, but this covey reads up to {FORMAT}. Upgrade it")
        if version == 1:
            tensors = format1.weights(tensors, config := self.config())
            return format1.replay(tensors, config) if with_replay else tensors
        return tensors

    def write_checkpoint(self, steps: int, tensors: Mapping[str, Tensor]) -> None:
        path = self.path / "checkpoints" / f"step-{steps:012d}.safetensors"
        path.parent.mkdir(exist_ok=True)
        files.write_tensors(path, tensors, {"config": fingerprint(self._config_json()), "format": str(FORMAT)})
        for old in [*self.checkpoints()[:-_KEPT_CHECKPOINTS], *path.parent.glob(f"step-*{files.PARTIAL}")]:
            old.unlink()

    @contextlib.contextmanager
    def claim(self, config: RunConfig) -> Iterator[Tensors | None]:
        """Hold the directory for training with `config`. Yields the checkpoint to resume from, if any."""
        self._refuse_strangers()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / _LOCK)  # The system releases it if the process dies.
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(f"another process is training in {self.path}") from None
        try:
            yield self._prepare(config)
        finally:
            lock.release()

    def require_same(self, config: RunConfig) -> None:
        """Refuse to go on with `config`, if the run was begun with another. Only its steps may be raised."""
        if not self.begun:
            return
        saved, wanted = (_without_places(each.to_json()) for each in (self.config(), config))
        if self._config_json()["format"] == 1:
            saved, wanted = format1.comparable(saved), format1.comparable(wanted)
        free = {key: saved[key] for key in ("steps", "compiled")}
        if found := differences(saved, _without_new_options(wanted, saved, config) | free):
            raise ValueError(
                f"{self.path} holds a different run: {'; '.join(found[:3])}. Choose another folder. To start from "
                f"this run's weights there, pass init_from={str(self.path)!r}, or --init-from on the command line"
            )
        if wanted["steps"] < saved["steps"]:
            raise ValueError(f"{self.path} is a run of {saved['steps']:,} steps, which may be raised but not lowered")

    def _prepare(self, config: RunConfig) -> Tensors | None:
        self.require_same(config)
        checkpoint, wanted = None, config.to_json()
        if self.begun:
            if self.checkpoints():
                checkpoint = self.read_checkpoint(with_replay=True)
            elif (self.path / METRICS).exists() and (self.path / METRICS).stat().st_size:
                raise ValueError(f"{self.path} has lost its checkpoints. Delete the folder to start again")
            saved = self._config_json()
            wanted = saved | {key: wanted[key] for key in ("steps", "compiled") if wanted[key] != saved.get(key, False)}
        with files.replacing(self.path / _CONFIG) as partial:
            partial.write_text(json.dumps(wanted, indent=2) + "\n", encoding="utf-8")
        return checkpoint

    def _refuse_strangers(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file, but a run needs a folder")
        if self.path.exists() and not (self.path / _CONFIG).exists():
            ours = {_LOCK, _CONFIG + files.PARTIAL}
            if any(entry.name not in ours for entry in self.path.iterdir()):
                raise ValueError(f"{self.path} is not empty, and has no {_CONFIG}. Choose a new or empty folder")

    def _config_json(self) -> dict[str, Any]:
        path = self.path / _CONFIG
        if not path.is_file():
            problem = f"it has no {_CONFIG}" if self.path.is_dir() else "there is no such folder"
            raise ValueError(f"{self.path} is not a run: {problem}")
        try:
            data = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        if not isinstance(data, dict) or type(data.get("format")) is not int or data["format"] < 1:
            raise ValueError(f"{path} is damaged, or is not covey's: it has no format version")
        if data["format"] > FORMAT:
            raise ValueError(f"{path} has format {data['format']}, but this covey reads up to {FORMAT}. Upgrade it")
        return data


def _without_new_options(wanted: dict[str, Any], saved: Mapping[str, Any], config: RunConfig) -> dict[str, Any]:
    """`wanted`, less the options that the user's algorithm has gained since it was `saved`, if they are not set."""
    defaults = {name: references.to_data(field.default) for name, field in options.fields(config.algo).items()}
    policies = dict(wanted["policies"])
    for name in policies.keys() & saved["policies"].keys():
        if (ours := policies[name]["algo"]) and (theirs := saved["policies"][name]["algo"]):
            kept = {key: value for key, value in ours.items() if key in theirs or value != defaults.get(key)}
            policies[name] = policies[name] | {"algo": kept}
    return wanted | {"policies": policies}


def _without_places(config: dict[str, Any]) -> dict[str, Any]:
    """The user's algorithm is known by its module's name and its own, wherever its file lies."""
    for policy in config["policies"].values():
        if own := policy["own_algo"]:
            module = re.split(r"[./\\]", own["code"].rpartition(":")[0].removesuffix(".py"))[-1]
            policy["own_algo"] = f"{module}:{own['name']}" if own["needed"] else own["name"]
    return config
