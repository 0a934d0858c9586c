"""Triton kernels for CUDA, each of which stands in for many of torch's launches. Plain torch defines their results.

A file that imports Triton is itself imported only after `launching.usable` has agreed.
"""
