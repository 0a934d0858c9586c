# Six algorithms on three tasks: `python benchmarks/learning.py algorithms` runs this, and reports on it.
# None takes a preset, since those favour PPO's family. QMIX acts by choices, and the report says so.
preset: none
steps: 300k
env_args: {max_steps: 100}
algo_args: {gamma: 0.95}
grid:
  env: [navigation, balance, sampling]
  algo: [ippo, mappo, happo, qmix, maddpg, masac]
  seed: [0, 1, 2, 3, 4]
