"""Loading Warp's modules from a cache that may be damaged or unwritable. Warp trusts whatever it finds there."""

import contextlib
import hashlib
import shutil
import tempfile
from pathlib import Path
from typing import Any

import warp as wp
from warp._src import context

from covey.compiler import native
from covey.util import files

_LOADED_SUFFIXES = (".o", ".meta", ".ptx", ".cubin")


def load(kernel: Any, device: str) -> None:
    """Call it before a launch, with `native.LOADING` held."""
    module, where = kernel.module, wp.get_device(device)
    block = context._resolve_launch_block_dim(where, None)
    if (where.context, block) in module.execs:
        return
    cache = wp.config.kernel_cache_dir
    entry = Path(cache, module.get_module_identifier(block))
    try:
        if any(stored.exists() and stored.read_bytes() != digest for stored, digest in _digests(entry).items()):
            shutil.rmtree(entry)
        module.load(where, block)
    except Exception as error:  # Warp raises plain ones. If the cache is not to blame, the error comes again.
        module.failed_builds.clear()
        with tempfile.TemporaryDirectory(prefix="covey-kernels-") as wp.config.kernel_cache_dir:
            try:
                module.load(where, block)
            finally:
                wp.config.kernel_cache_dir = cache
        shutil.rmtree(entry, ignore_errors=True)
        native.warn_of_cache(cache, getattr(error, "strerror", None) or "an entry is damaged")
    with contextlib.suppress(OSError):
        for stored, digest in _digests(entry).items():
            if not stored.exists():
                with files.replacing(stored) as partial:
                    partial.write_bytes(digest)


def _digests(entry: Path) -> dict[Path, bytes]:
    """For each file that Warp may load: where its digest is kept, and what that is now."""
    return {
        path.with_name(f"{path.name}.sha256"): hashlib.sha256(path.read_bytes()).hexdigest().encode()
        for path in entry.glob("*")
        if path.suffix in _LOADED_SUFFIXES
    }
