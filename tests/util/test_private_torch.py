"""torch's private names that covey uses, for speed or because nothing public does the job.

torch may change them in any release. Each has a check here, whose failure says which one and where.
"""

import ast
from pathlib import Path

import pytest
import torch

import covey

SOURCE = Path(covey.__file__).parent
OF_OBJECTS = {
    "_version",
    "_cdata",
    "_backward_hooks",
    "_schema",
    "_op",
    "_is_all_true",
}  # of tensors, storages and operators
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function


@check
def _is_any_autocast_enabled():
    with torch.autocast("cpu"):
        assert torch._C._is_any_autocast_enabled()
    assert not torch._C._is_any_autocast_enabled()


@check
def _are_functorch_transforms_active():
    assert torch.vmap(lambda x: x + torch._C._are_functorch_transforms_active())(torch.zeros(1)) == 1
    assert not torch._C._are_functorch_transforms_active()


@check
def _current_level():
    with torch.autograd.forward_ad.dual_level():
        assert torch.autograd.forward_ad._current_level == 0
    assert torch.autograd.forward_ad._current_level < 0


@check
def _len_torch_function_stack():
    with torch.device("meta"):
        assert torch._C._len_torch_function_stack()
    assert not torch._C._len_torch_function_stack()


@check
def _C():
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *_, **__):
            raise AssertionError("DisableTorchFunction no longer hides calls from a mode")

    with Refusing(), torch._C.DisableTorchFunction():
        torch.zeros(1)
    assert Path(torch._C.__file__).is_file()


@check
def _foreach_lerp_():
    torch._foreach_lerp_([trailing := torch.tensor(1.0)], [torch.tensor(5.0)], 0.25)
    assert trailing == 2


@check
def _foreach_copy_():
    torch._foreach_copy_(targets := [torch.zeros(2), torch.tensor(False)], [torch.ones(2), torch.tensor(True)])
    assert all(each.all() for each in targets)


@check
def _op():
    assert torch.ops.aten.add.out._op(torch.ones(1), 2, out=(total := torch.zeros(1))) == total == 3


@check
def _is_all_true():
    assert [bool(torch.tensor([True, each])._is_all_true()) for each in (True, False)] == [True, False]


@check
def _fused_adam_():
    weight, gradient, mean, square = torch.tensor([[1.0], [4.0], [0.0], [0.0]])
    options = {"eps": 0.0, "weight_decay": 0.0, "amsgrad": False, "maximize": False}
    torch._fused_adam_(
        [weight],
        [gradient],
        [mean],
        [square],
        [],
        [torch.tensor(1.0)],
        lr=torch.tensor(0.1),
        beta1=0.5,
        beta2=0.75,
        **options,
    )
    assert [weight.item(), mean.item(), square.item()] == pytest.approx([0.9, 2, 4])


@check
def _decomp():
    from torch._decomp import decomposition_table

    assert decomposition_table[torch.ops.aten.hardtanh.default](torch.tensor(3.0), -1, 2) == 2


@check
def _python_dispatch():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Naming(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            seen.append(operator)
            return operator(*arguments, **keywords or {})

    seen, x = [], torch.ones(1, requires_grad=True)
    with Naming():
        x.tanh().backward()
    assert torch.ops.aten.tanh_backward.default in seen


@check
def _DisableTorchDispatch():
    class Refusing(torch.utils._python_dispatch.BaseTorchDispatchMode):
        def __torch_dispatch__(self, *_, **__):
            raise AssertionError("it no longer hides operators from a mode")

    with Refusing(), torch._C._DisableTorchDispatch():
        torch.zeros(1)


@check
def _schema():
    first, second, _ = torch.ops.aten.add_.Tensor._schema.arguments
    assert (first.alias_info.is_write, second.name, second.alias_info) == (True, "other", None)


@check
def _version():
    before = (whole := torch.zeros(3))._version
    whole[1:].add_(1)
    assert whole._version > before


@check
def _functorch():
    assert torch._C._functorch._is_vmap_fallback_enabled()
    torch._C._functorch._set_vmap_fallback_enabled(True)


@check
def _get_current_function_mode():
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert torch.overrides._get_current_function_mode() is mode


@check
def _get_current_dispatch_mode():
    with torch.utils._python_dispatch.BaseTorchDispatchMode() as mode:
        assert torch.utils._python_dispatch._get_current_dispatch_mode() is mode


@check
def _cdata():
    assert torch.Generator()._cdata != torch.default_generator._cdata
    whole, other = torch.zeros(3), torch.zeros(3)
    assert whole[1:].untyped_storage()._cdata == whole.untyped_storage()._cdata != other.untyped_storage()._cdata


@check
def _backward_hooks():
    x = torch.zeros(1, requires_grad=True)
    assert not x._backward_hooks
    x.register_hook(abs)
    assert len(x._backward_hooks) == 1


@check
def _abort_process_group():
    assert callable(torch.distributed.distributed_c10d._abort_process_group)


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "torch":
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value).partition(".")[0]
            if owner in ("torch", "dist", "nn", "F") or (owner != "self" and node.attr in OF_OBJECTS):
                yield node.attr


@pytest.fixture(scope="module")
def users():
    """The files that use each private name."""
    found = {}
    for path in SOURCE.rglob("*.py"):
        for name in private_names(ast.parse(path.read_bytes())):
            if name.startswith("_") and not name.startswith("__"):
                found.setdefault(name, set()).add(path.relative_to(SOURCE).as_posix())
    return found


def test_each_private_name_has_a_check(users):
    assert users.keys() == CHECKS.keys()


@pytest.mark.parametrize("name", CHECKS)
def test_it_still_does_what_covey_relies_on(name, users):
    try:
        CHECKS[name]()
    except Exception as error:
        pytest.fail(f"torch {torch.__version__} has changed {name}, which {sorted(users[name])} use: {error!r}")
