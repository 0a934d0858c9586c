"""Transforms between an env and a policy. They are saved with the policy."""
