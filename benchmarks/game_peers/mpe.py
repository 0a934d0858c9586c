"""The speed of mpe2's own envs."""

import time

from mpe2.all_modules import mpe_environments


def steps_per_second(task: str, seconds: float) -> float:
    """Of one parallel env with random actions that are drawn beforehand, in CPU time. `task` is as "simple_spread"."""
    modules = {name.rpartition("/")[2].rpartition("_v")[0]: module for name, module in mpe_environments.items()}
    env = modules[task.removeprefix("mpe/")].parallel_env()
    env.reset(seed=0)
    actions = [{agent: env.action_space(agent).sample() for agent in env.agents} for _ in range(100)]
    steps, start = 0, time.process_time()
    while (elapsed := time.process_time() - start) < seconds:
        for each in actions:
            env.step(each)
            if not env.agents:
                env.reset()
        steps += len(actions)
    return steps / elapsed
