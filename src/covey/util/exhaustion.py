"""Telling a lack of memory from other errors."""

import torch

_WORDS = ("out of memory", "_ALLOC_FAILED", "Failed to allocate", "can't allocate memory")


class TooLargeError(ValueError):
    """It would not fit in memory."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether it, or an error that led to it, says so. CUDA's libraries and a CPU's allocator say it only in words."""
    if error is None:
        return False
    in_words = isinstance(error, RuntimeError) and any(words in str(error) for words in _WORDS)
    is_so = in_words or isinstance(error, TooLargeError | MemoryError | torch.OutOfMemoryError)
    return is_so or is_out_of_memory(error.__cause__ or error.__context__)
