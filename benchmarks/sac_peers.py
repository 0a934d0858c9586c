"""SAC on Pendulum-v1 in other libraries, for compiling.py. It imports no torch, which RLtools cannot run beside.

Each function gives the seconds of a first run, which sets up and compiles, and of a second.
"""

import os
import time

import gymnasium
import numpy as np

HIDDEN, MINIBATCH, WARMUP_STEPS = 64, 100, 100


def pendulum():
    one = np.float32(1)
    return gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1", disable_env_checker=True), -one, one)


def with_rltools(steps):
    import rltools

    start, seconds = time.perf_counter(), []
    # Its networks have three layers by default, of which two are hidden.
    sizes = {"ACTOR_HIDDEN_DIM": HIDDEN, "CRITIC_HIDDEN_DIM": HIDDEN, "N_WARMUP_STEPS": WARMUP_STEPS}
    sizes |= {"ACTOR_BATCH_SIZE": MINIBATCH, "CRITIC_BATCH_SIZE": MINIBATCH}
    module = rltools.SAC(pendulum, enable_evaluation=False, STEP_LIMIT=steps, **sizes)
    for seed in range(2):
        state = module.State(seed)
        while not state.step():
            pass
        seconds.append(time.perf_counter() - start)
        start = time.perf_counter()
    return seconds


def with_sbx(steps):
    if hasattr(os, "sched_setaffinity"):  # XLA sizes its thread pools by the cores that it may use.
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    import sbx

    start, seconds = time.perf_counter(), []
    settings = {"batch_size": MINIBATCH, "train_freq": 4, "gradient_steps": 4, "learning_starts": WARMUP_STEPS}
    model = sbx.SAC("MlpPolicy", pendulum(), policy_kwargs={"net_arch": [HIDDEN, HIDDEN]}, **settings)
    for _ in range(2):  # A new model would be compiled anew. Each call has its own warm-up steps.
        model.learn(steps)
        seconds.append(time.perf_counter() - start)
        start = time.perf_counter()
    return seconds
