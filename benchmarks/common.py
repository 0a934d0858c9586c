"""What the benchmarks share."""

import os
import platform
import sys
import time
from importlib.metadata import version

import torch

import covey

SEEDS = (0, 1, 2)


def timed_training(*arguments, **keywords):
    start = time.perf_counter()
    policy = covey.train(*arguments, verbose=False, **keywords)
    return policy, f"{time.perf_counter() - start:.1f}"


def describe_machine(*packages):
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "warp-lang", *packages))
    print(f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}, {versions}\n")


def thread_counts():
    return sorted({1, os.cpu_count() or 1, torch.get_num_threads()})


class Table:
    """Markdown, printed a row at a time. It remembers whether any row missed its target."""

    missed = False

    def __init__(self, *header):
        self._text = "| " + " | ".join(header) + " |\n|" + "---|" * len(header) + "\n"
        print("\n" + self._text, end="")

    def __str__(self):
        return self._text

    def row(self, *cells, ok=True):
        self._text += (line := "| " + " | ".join(map(str, cells)) + " |") + "\n"
        print(line + ("" if ok else " MISSED"), flush=True)
        Table.missed |= not ok


def finish():
    sys.exit(1 if Table.missed else 0)
