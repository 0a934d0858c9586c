# The table of scores in docs/benchmarks.md: `python benchmarks/learning.py presets` runs this, and adds the baselines.
preset: best
grid:
  env: [
    balance, ball_passage, ball_trajectory, buzz_wire, discovery, dispersion, dropout, fleet, flocking, football,
    give_way, joint_passage, joint_passage_size, maze, multi_give_way, navigation, passage, reverse_transport,
    road_traffic, sampling, simple, simple_adversary, simple_crypto, simple_push, simple_reference,
    simple_speaker_listener, simple_spread, simple_tag, simple_world_comm, transport, warehouse, wheel, wind_flocking,
  ]
  seed: [1, 2, 3] # They were tuned on seed 0.
