#!/usr/bin/env bash
# Runs a command that starts Ray or Weights & Biases, so that it cannot reach beyond this machine. Linux only.
#
# Ray asks the cloud providers' metadata addresses where it is, even with usage statistics off, unless it finds a
# cluster configuration in HOME. So the command gets a HOME with one, and a network that has only the loopback device.
set -euo pipefail

home=$(mktemp -d)
trap 'rm -rf "$home"' EXIT
echo 'provider: {type: local}' >"$home/ray_bootstrap_config.yaml"
export WARP_CACHE_PATH="${WARP_CACHE_PATH:-$HOME/.cache/warp}"
export HOME="$home" RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 WANDB_MODE=offline COVEY_OFFLINE=1
export RAY_worker_niceness=0 # Or its workers starve while other tests run.

as_root=()
[ "$(id -u)" = 0 ] || as_root=(--map-root-user)
unshare --net "${as_root[@]}" sh -c 'ip link set lo up && exec "$@"' sh "$@"
