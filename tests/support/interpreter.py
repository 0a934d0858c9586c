"""Triton's kernels with no GPU: run on CPU tensors by its interpreter, and built for the GPUs that they may meet."""

import pytest
import torch

from covey.fused import launching

SHARED_MEMORY = {(7, 5): 64 * 1024, (8, 6): 99 * 1024, (9, 0): 227 * 1024}  # bytes for one program


class Interpreter:
    """While it lasts, the CPU counts as a GPU of that `capability`, with four processors."""

    def __init__(self, monkeypatch):
        self._triton = triton = pytest.importorskip("triton", minversion="3.7")
        self._gpus = {}
        self.capability, self._builds = (9, 0), False
        self.launched = []
        """The name of each launch's kernel, those of the first checks too."""
        self.shared_memory = []
        """Of each kernel that was built."""
        monkeypatch.setattr(launching, "verdicts", {})
        monkeypatch.setattr(launching, "gpu_of", self._gpus.get)  # A recording takes a lambda for a user's code.
        monkeypatch.setattr(triton.JITFunction, "run", lambda *given, **named: self._run(*given, **named))
        monkeypatch.setattr(triton.JITFunction, "__call__", lambda kernel, *a, **k: _rewritten(kernel)(*a, **k))

    @property
    def capability(self):
        return self._gpus[torch.device("cpu")].capability

    @capability.setter
    def capability(self, capability):
        self._gpus[torch.device("cpu")] = launching.Gpu(capability, 4, SHARED_MEMORY[capability])

    def build_for(self, capability):
        """From now on each launch is first built for that GPU, and fails as it would there if it does not fit."""
        self.capability, self._builds = capability, True
        launching.verdicts.clear()

    @property
    def refusals(self):
        """Why kernels are not used. Any that is left at the end of a test fails it, but for a lack of memory."""
        return [error for error in launching.verdicts.values() if error is not None]

    def finish(self):
        for error in self.refusals:
            if not isinstance(error, self._triton.OutOfResources):
                raise error

    def _run(self, kernel, *arguments, grid, warmup, **constants):
        from triton.runtime import interpreter

        if self._builds:
            self.shared_memory.append(needed := build(kernel, arguments, constants, self.capability).metadata.shared)
            if needed > (limit := SHARED_MEMORY[self.capability]):
                raise self._triton.OutOfResources(needed, limit, "shared memory")
        self.launched.append(kernel.__name__)
        patches = interpreter._patch_lang(self._triton.language.standard.sum.fn)  # for Triton's own functions
        try:
            interpreter.GridExecutor(_rewritten(kernel), kernel.arg_names, grid)(*arguments, **constants)
        finally:
            patches.restore()


def build(kernel, arguments, constants, capability):
    """As a launch would specialise it."""
    from triton import compiler
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import create_function_from_signature

    backend = compiler.make_backend(target := GPUTarget("cuda", 10 * capability[0] + capability[1], 32))
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **constants)
    options, *source = kernel._pack_args(backend, constants, *bound)
    return compiler.compile(compiler.ASTSource(kernel, *source), target, vars(options))


def _rewritten(kernel):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction.rewritten_fn.get(kernel.fn) or InterpretedFunction(kernel.fn).rewrite()
