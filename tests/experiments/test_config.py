from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.connectors import FrameStack
from covey.sim import maps
from covey.training.run import Run
from covey.util import options, yaml_files

TEXT = """\
env: navigation  # é
steps: 0.4k
num-envs: 20
seed: 3
compile: False
env_args: {n_agents: 2, shared_rew: no, max_steps: 7}
algo_args:
  lr: 3e-4
  hidden: 16
  lr_decay: True
algo_args.entropy_coef: 0:1e-2,1k:0
init_from: None
"""


@pytest.mark.parametrize(
    "data",
    [TEXT.encode(), TEXT.encode("utf-16"), ("---\n" + TEXT).replace("\n", " \r\n").encode("utf-8-sig")],
    ids=["clean", "utf-16", "windows"],
)
def test_a_file_means_what_people_intend_however_it_was_saved(data, covey_line):
    Path("run.yaml").write_bytes(data)
    covey_line("train --config run.yaml --episodes 2 --out run")
    config = Run("run").config()
    assert (config.env, config.steps, config.num_envs, config.seed, config.compiled) == (
        "navigation",
        400,
        20,
        3,
        False,
    )
    assert config.env_args.items() >= {"n_agents": 2, "shared_rew": False, "max_steps": 7}.items()
    assert covey.read_config("run.yaml")["compile"] is False
    algo = config.algo
    assert (algo.lr, algo.hidden, algo.lr_decay, algo.entropy_coef) == (3e-4, (16,), True, ((0, 0.01), (1000, 0)))
    covey.train(**covey.read_config("run.yaml"), out="run", verbose=False)  # It would refuse any other settings.


def test_flags_override_the_file_entry_by_entry(covey_line):
    Path("run.yaml").write_text(TEXT + "out: theirs\neval_every: 200\neval_episodes: 3\n", encoding="utf-8")
    covey_line("train --config run.yaml --episodes 2 --out ours --seed 0 --lr 0.5 --env-args n_agents=3")
    config = Run("ours").config()
    assert (config.seed, config.algo.lr, config.env_args["n_agents"]) == (0, 0.5, 3)
    assert (config.algo.hidden, config.env_args["max_steps"], config.plan["eval_episodes"]) == ((16,), 7, 3)
    assert not Path("theirs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env: simple\nstesp: 3", "run.yaml: unknown key 'stesp'. Did you mean 'steps'"),
        ("env: simple\nlr: 3", "write algo_args.lr"),
        ("env: simple\nalgo_args: {gama: 3}", "Did you mean 'gamma'"),
        ("env: simple\nalgo_arg.lr: 3", "Did you mean 'algo_args'"),
        ("env: simple\nsteps: 1\nsteps: 2", 'line 3: .*duplicate key "steps"'),
        ("env: simple\nalgo_args: {lr: 1}\nalgo_args.lr: 2", "algo_args.lr is given twice"),
        ("env: simple\nalgo_args:\n\tlr: 1", "line 3"),
        ("env: simple\nalgo_args: lr=1", "algo_args must be a dict"),
        ("env: simple\nout: {a: 7}", "out must be text, got {'a': 7}. Put it in quotes"),
        ("env: simple\nalgo_args: &own {hidden: *own}", "an alias is inside its own anchor"),
        ("env: simple\nsteps: 1,5", "steps must be a whole number"),
        ("env: simple\nconnectors: [Flaten]", "Did you mean 'Flatten'"),
        ("env: simple\nconnectors: [{FrameStack: {size: 2}}]", "cannot make the connector FrameStack"),
        ("env: simple\ngrid: {seed: [0]}", "is for covey sweep"),
        ("env: !!python/object/apply:os.getcwd []", "env must be text|only plain values"),
        ("steps: 3", "ENV, unless a --config file has env"),
        ("env: [simple, wheel]", "env must be text"),
        ("", "it must have lines such as"),
        ("env: caf\xe9", "not YAML in UTF-8"),
    ],
)
def test_a_mistake_in_a_file_is_named(text, message, covey_line):
    Path("run.yaml").write_bytes(text.encode("latin-1"))
    with pytest.raises(ValueError, match=message):
        raise ValueError(covey_line("train --config run.yaml", code=2))
    assert not Path("runs").exists()


def test_a_file_names_code_and_connectors_and_quotes_keep_text_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("def stop(row, policy):\n    return True\n")
    Path("run.yaml").write_text(
        "callbacks: [mine.py:stop]\nconnectors: [Flatten, {FrameStack: 3}]\npreset: none\nout: 2026-01-02\n"
        "env: gym:Taxi-v4\nenv_args: {a: '300k', b: 300k, c: no}"
    )
    config = covey.read_config("run.yaml")
    assert config["callbacks"][0](None, None) is True
    assert isinstance(config["connectors"][1], FrameStack)
    assert (config["preset"], config["out"], config["env"]) == ("none", "2026-01-02", "gym:Taxi-v4")
    assert [options.guess(value) for value in config["env_args"].values()] == ["300k", 300_000, False]


@pytest.mark.parametrize("step", ["[{}]", "{{<<: [{}]}}"])
@pytest.mark.parametrize("read", [covey.read_config, lambda path: maps.read(path, None, None, None)])
def test_a_file_is_refused_if_its_aliases_make_it_too_large(tmp_path, read, step):
    lines = [f"a{i + 1}: &a{i + 1} {step.format(', '.join([f'*a{i}'] * 10))}" for i in range(12)]
    for text in ("\n".join(["a0: &a0 {x: 1}", *lines]), f"a: &a {'x' * 30_000}\nb: [{'*a, ' * 9}]", "- 1\n" * 70_000):
        (path := tmp_path / "large.yaml").write_text(text)
        with pytest.raises(ValueError, match="more than 250,000 bytes"):
            read(path)


def test_aliases_and_merges_within_the_limit_are_read(tmp_path):
    (path := tmp_path / "run.yaml").write_text("a: &a {x: 1, y: 2}\nb: {<<: [*a, {x: 5, z: !!str 3}], y: 4}\nc: *a")
    assert options.guess(yaml_files.read(path)) == {
        "a": {"x": 1, "y": 2},
        "b": {"x": 1, "y": 4, "z": "3"},
        "c": {"x": 1, "y": 2},
    }


def test_a_grid_is_refused_by_its_size_before_it_is_listed(tmp_path):
    for grid, size in [({"seed": range(10**12)}, 10**12), ({"seed": range(1001), "steps": range(1, 101)}, 100_100)]:
        with pytest.raises(ValueError, match=f"{size:,} cells, and the limit is 100,000"):
            covey.sweep({"env": "simple", "grid": grid}, out=tmp_path)


WORDS = st.text(st.characters(codec="utf-8", exclude_categories=["C", "Zl", "Zp"]), max_size=6)
SCALARS = st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(allow_nan=False, allow_infinity=False)


@given(
    st.dictionaries(
        st.sampled_from("abc"), SCALARS | WORDS | st.sampled_from(["1k", "none", "3e-4", "a: b", "~", "no"])
    )
)
def test_what_is_written_is_read_back(tmp_path_factory, data):
    yaml_files.write(path := tmp_path_factory.getbasetemp() / "written.yaml", data)
    assert {key: options.guess(value) for key, value in yaml_files.read(path).items()} == data


def test_a_file_is_written_in_utf_8_whatever_the_systems_code_page(tmp_path, monkeypatch):
    monkeypatch.setattr("io.text_encoding", lambda encoding, *_: encoding or "cp1252")
    yaml_files.write(path := tmp_path / "written.yaml", data := {"out": "C:/Users/José/実験"})
    assert yaml_files.read(path) == data
