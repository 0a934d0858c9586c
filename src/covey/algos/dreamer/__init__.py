"""DreamerV3 (Hafner et al. 2023, arXiv 2301.04104), with action masks that hold in imagination too."""

from covey.algos.dreamer.algorithm import SIZES, Dreamer

__all__ = ["SIZES", "Dreamer"]
