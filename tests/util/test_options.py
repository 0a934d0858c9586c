from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.util import options


@pytest.mark.parametrize(
    "text", ["500000", "5e5", "5E+5", "500_000", "500k", "500K", "0.5M", " 500k ", 5e5, np.int64(500000)]
)
def test_numbers_may_be_typed_in_many_ways(text):
    number = options.read("steps", text, int)
    assert (number, type(number)) == (500_000, int)


@given(st.integers(0, 2**63 - 1))
def test_whole_numbers_are_read_exactly(number):
    assert options.read("seed", str(number), int) == options.read("seed", f"{number:_}", int) == number


@pytest.mark.parametrize(
    "text", ["", "k", "1.5", "1,000", "nan", "inf", "1e999", "five", True, None, [1], float("nan")]
)
def test_what_is_not_a_whole_number_is_refused_by_name(text):
    with pytest.raises(ValueError, match="steps must be a whole number, got"):
        options.read("steps", text, int)


@pytest.mark.parametrize(
    ("text", "value"), [("true", True), ("TRUE", True), ("False", False), ("fAlSe", False), (np.True_, True)]
)
def test_booleans_may_be_in_any_letter_case(text, value):
    assert options.read("flag", text, bool) is value


@dataclass
class Example:
    size: int = options.option(1, "", least=1)
    layers: tuple[int, ...] = (1,)
    limit: float | None = 1.0
    mode: Literal["a", "b"] = "a"
    label: str = ""


def test_text_is_read_by_the_type_of_its_option():
    built = options.build(Example, {"size": "2k", "layers": "64,32", "limit": "None", "mode": "b", "label": "12"})
    assert built == Example(2000, (64, 32), None, "b", "12")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sise": 1}, "unknown Example option 'sise'. Did you mean 'size'"),
        ({"size": 0}, "size must be at least 1, got 0"),
        ({"mode": "c"}, "mode must be 'a' or 'b', got 'c'"),
        ({"limit": "maybe"}, "limit must be a finite number, or None, got 'maybe'"),
        ({"layers": 3}, "layers must be a list"),
    ],
)
def test_bad_options_say_what_was_expected(given, message):
    with pytest.raises(ValueError, match=message):
        options.build(Example, given)
