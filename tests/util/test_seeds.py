from hypothesis import example, given, settings
from hypothesis import strategies as st

from covey.util import seeds


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 2**20) | st.integers(0, 2**63 - 1))
@example(2**31 - 1)
@example(seeds.unseen())
@example(seeds.derived(seeds.unseen(), "choosing") - 3)
def test_derived_seeds_give_no_env_the_seed_of_another_and_fit_in_31_bits(seed):
    scoring = [seeds.derived(seed, each) for each in ("validation", "report", "tuning", "summary")] + [
        seeds.unseen(seed)
    ]
    others = [seeds.derived(seed, each, 500_000) for each in ("rating", "resuming", "probing")]
    derived = [*scoring, *(seeds.derived(each, "choosing") for each in scoring), *others]
    for spread in (seeds.of_env, int.__add__):  # The second is a vector env's.
        batches = [{spread(each, i) for i in range(256)} for each in (seed, *derived)]
        assert len(set().union(*batches)) == 256 * len(batches)
        assert max(set().union(*batches[1:])) < 2**31


def test_the_usual_runs_are_evaluated_on_the_same_episodes():
    assert len({seeds.unseen(seed) for seed in (*range(2000), 12345, 123456)}) == 1
