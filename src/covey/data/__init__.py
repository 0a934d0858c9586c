"""What is learned from: the `Batch`, and the rollout and replay buffer that it is read from."""
