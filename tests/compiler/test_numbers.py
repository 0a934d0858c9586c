"""A stand-in for a number does what the number would, among numbers and with tensors."""

import math
import operator

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from covey.compiler.numbers import Numbers, is_number
from covey.compiler.tracing import Tracer

BINARY = [getattr(operator, name) for name in ("add", "isub", "imul", "truediv", "floordiv", "mod", "gt", "eq", "and_")]
BINARY += [min, max, lambda a, b: a or b, lambda a, b: a ** min(max(b, -3), 3)]
UNARY = [operator.neg, operator.not_, abs, round, math.floor, lambda x: round(x, 1), lambda x: isinstance(x, int)]
FORMULAS = st.recursive(
    st.sampled_from(["p", "p", "p", 0, 2, -3, 0.1, 0.5, True]),
    lambda part: st.tuples(st.sampled_from(BINARY), part, part) | st.tuples(st.sampled_from(UNARY), part),
    max_leaves=6,
)


def outcome(formula, p):
    def worked_out(part):
        return part[0](*map(worked_out, part[1:])) if type(part) is tuple else p if type(part) is str else part

    try:
        return worked_out(formula)
    except (ArithmeticError, TypeError) as error:
        return type(error)


def shown(result):
    return repr(result.value if is_number(result) else result)


@given(FORMULAS, st.floats(0, 1), st.floats(0, 1))
def test_any_formula_follows_its_number_or_else_asks_for_a_new_trace(formula, first, second):
    numbers = Numbers(torch.device("cpu"))
    traced = outcome(formula, numbers.stand_in("p", first))
    assert shown(traced) == repr(outcome(formula, first))
    assume(not isinstance(traced, type))
    if not numbers.update({"p": second}):
        traced = outcome(formula, numbers.stand_in("p", second))
    assert shown(traced) == repr(outcome(formula, second))


def assigned(x, n):
    x = x.clone()
    x[0] = n
    return x


def in_place(x, n):
    alias = x = x.clone()
    x *= n
    return alias


USES = {
    "operators": lambda x, n: [x * n, n * x, x + n, n / (x + 1), x > n, n == x],
    "division": lambda x, n: [x // n, x % n, n - x],
    "choice": lambda x, n: [torch.where(x > 0, n, x), torch.where(x > 0, n, 0), x.masked_fill(x > 0, n)],
    "limits": lambda x, n: [x.clamp(max=n), x.clamp(0, n), x.clamp_min(n)],
    "new tensors": lambda x, n: [torch.tensor(n), torch.as_tensor(n, dtype=x.dtype), x.new_tensor(n)],
    "assigned": assigned,
    "in place": in_place,
}


@pytest.mark.parametrize("use", USES.values(), ids=list(USES))
def test_with_a_tensor_it_gives_the_dtype_and_the_value_that_the_number_would(use):
    for value in (2.5, 2, True):
        for x in (torch.arange(3), torch.arange(3).int(), torch.arange(3.0), torch.arange(3) > 0):
            try:
                expected = use(x, value)
            except RuntimeError:  # Such as a float into integers.
                continue
            number = Numbers(x.device).stand_in("p", value)
            found = Tracer(101).run(lambda _, x=x, number=number: use(x, number))
            torch.testing.assert_close(found, expected, atol=0, rtol=0)
