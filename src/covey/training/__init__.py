"""The one training loop, evaluation, policies, and runs on disk."""
