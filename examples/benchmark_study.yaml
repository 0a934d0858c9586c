# Four algorithms on three of the field's benchmarks, with five seeds each:
#   covey sweep examples/benchmark_study.yaml --out runs/benchmarks
#   covey report runs/benchmarks
eval_every: 100k
grid: {seed: [0, 1, 2, 3, 4]}
methods:
  IPPO: {algo: ppo}
  MAPPO: {algo: mappo}
  VDN: {algo: vdn}
  QMIX: {algo: qmix}
tasks:
  MPE spread: {env: mpe/simple_spread, steps: 1M}
  Foraging 8x8 coop: {env: lbf/8x8-2p-2f-coop, steps: 1.5M}
  Overcooked cramped room: {env: overcooked/cramped_room, steps: 1.5M}
