"""How fast the real lbforaging steps."""

import time

import gymnasium


def steps_per_second(task: str, seconds: float) -> float:
    """Env steps for each second of CPU time, with random actions drawn beforehand, and without Gymnasium's wrappers."""
    env = gymnasium.make(f"lbforaging:Foraging-{task.removeprefix('lbf/')}-v3").unwrapped
    env.reset(seed=0)
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(1000)]
    start, steps = time.process_time(), 0
    while (spent := time.process_time() - start) < seconds:
        for _ in range(50):
            if env.step(actions[steps % len(actions)])[2]:
                env.reset()
            steps += 1
    return steps / spent
