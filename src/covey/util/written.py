"""Values as written on the command line, or in a file without quotes. Only an option's type says if 3m is text."""

from typing import Any


class Written:
    text: str
    meaning: Any
    """By the rules of YAML. It is the text itself if those make nothing of it, and on the command line."""


class Typed(Written, str):
    """Text that may stand for a value of any type."""

    def __init__(self, text: str) -> None:
        self.text = self.meaning = str(text)


class _Int(Written, int):
    pass


class _Float(Written, float):
    pass


def scalar(text: str, meaning: Any) -> Written:
    """One of a YAML file. If it means a number, it also acts as that number."""
    kind = {int: _Int, float: _Float}.get(type(meaning))
    value: Written = kind(meaning) if kind else Typed(text)
    value.text, value.meaning = text, meaning
    return value


def meant(value: Any) -> Any:
    """With its `meaning` in place of whatever is `Written`, at any depth. A list or dict without any is not copied."""
    if not is_in(value):
        return value
    if isinstance(value, dict):
        return {meant(key): meant(each) for key, each in value.items()}
    return [meant(each) for each in value] if isinstance(value, list) else value.meaning


def is_in(value: Any) -> bool:
    """Whether `value` is or holds anything `Written`."""
    if isinstance(value, dict):
        return any(map(is_in, [*value, *value.values()]))
    return any(map(is_in, value)) if isinstance(value, list) else isinstance(value, Written)
