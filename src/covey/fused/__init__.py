"""Triton kernels for CUDA, each of which stands in for many of torch's launches. Plain torch defines their results.

Only `launching` and `operation` may be imported at any time. The other files import Triton, so a caller imports one
only after `launching.usable` has agreed.
"""
