"""BenchMARL's MAPPO on `navigation`: python examples/with_benchmarl.py

BenchMARL pins an older TorchRL, so give it an environment of its own: `make test-benchmarl` builds one.
"""

import tempfile

from benchmarl.algorithms import MappoConfig
from benchmarl.environments import TaskClass
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from torchrl.data import Composite

import covey


class CoveyTask(TaskClass):
    """Any scenario by its name. `config` has the keywords of `covey.make`, with `max_steps` among them."""

    def get_env_fun(self, num_envs, continuous_actions, seed, device):
        given = {"num_envs": num_envs, "continuous_actions": continuous_actions, "seed": seed or 0, "device": device}
        return lambda: covey.to_torchrl(self.name, **given, **self.config)

    def supports_continuous_actions(self):
        return True

    def supports_discrete_actions(self):
        return True

    def has_render(self, env):
        return True

    def max_steps(self, env):
        return self.config["max_steps"]

    def group_map(self, env):
        return env.group_map

    def observation_spec(self, env):
        return of_groups(env, "observation")

    def action_mask_spec(self, env):
        return of_groups(env, "action_mask")

    def info_spec(self, env):
        return of_groups(env, "info")

    def state_spec(self, env):
        specs = env.full_observation_spec_unbatched
        return Composite(state=specs["state"]) if "state" in specs else None

    def action_spec(self, env):
        return env.full_action_spec_unbatched

    @staticmethod
    def env_name():
        return "covey"


def of_groups(env, key):
    """That entry of each group that has it; or None."""
    specs = {group: env.full_observation_spec_unbatched[group] for group in env.group_map}
    found = {group: Composite({key: own[key]}, shape=own.shape) for group, own in specs.items() if key in own}
    return Composite(found) if found else None


class Returns(Callback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_batch_collected(self, batch):
        self.seen.append(self.experiment.mean_return)


def main(iterations=15, **options):
    config, model, returns = ExperimentConfig.get_from_yaml(), MlpConfig.get_from_yaml(), Returns()
    config.max_n_iters, config.max_n_frames, config.lr, config.gamma = iterations, None, 3e-3, 0.95
    config.on_policy_n_envs_per_worker, config.on_policy_minibatch_size, config.on_policy_n_minibatch_iters = 60, 500, 2
    config.loggers, config.render, model.num_cells = ["csv"], False, [64, 64]
    config.prefer_continuous_actions = options.pop("continuous_actions", True)
    task = CoveyTask("navigation", {"max_steps": 100, "shared_rew": False, **options})
    with tempfile.TemporaryDirectory() as config.save_folder:
        Experiment(task, MappoConfig.get_from_yaml(), model, seed=0, config=config, callbacks=[returns]).run()
    return returns.seen[0], returns.seen[-1]


if __name__ == "__main__":
    print("Return per robot: {:.2f} at first, {:.2f} at last".format(*main()))
