import inspect
import pickle
from dataclasses import replace

import pytest

import covey
from covey.api.train_options import TrainOptions
from covey.util import options


def test_it_has_each_keyword_of_train_but_the_envs_with_the_same_default():
    defaults = {name: each.default for name, each in inspect.signature(covey.train).parameters.items()}
    del defaults["env"], defaults["env_args"]
    assert options.values(TrainOptions()) == defaults


def test_equal_settings_are_equal_records_however_they_were_written_or_sent():
    typed = TrainOptions(steps="2k", seed="3", use_masks="no", algo_args={"lr": 0.1})
    assert typed == TrainOptions(steps=2000, seed=3, use_masks=False, algo_args={"lr": 0.1})
    assert typed == pickle.loads(pickle.dumps(typed)) != replace(typed, seed=4)


def test_a_copy_with_changes_is_checked():
    with pytest.raises(ValueError, match="num_envs must be a multiple of workers=4, got 6"):
        replace(TrainOptions(num_envs=6, workers=2), workers=4)
