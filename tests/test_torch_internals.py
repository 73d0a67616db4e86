"""One module holds torch's private names, and says clearly when a release of torch lacks one."""

import ast
import re

import pytest
import torch

from halfcheck import BadInput, torch_internals
from tests.support.paths import ROOT

HARNESS = ROOT / "harness" / "halfcheck"
UNDOCUMENTED = {"found_inf", "grad_scale", "profile_hook_step"}
NOT_TORCHS = {"_exit", "_getframe", "_current_frames", "_asdict", "_replace", "_tw"}  # Python's and pytest's
PRIVATE_MODULE = re.compile(r"torch(\.\w+)*\._[A-Za-z]")


def is_private(name):
    return name in UNDOCUMENTED or (name.startswith("_") and not name.startswith("__") and name not in NOT_TORCHS)


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def private_names(source):
    """Return the private names that a module uses and does not define itself."""
    used = set()
    defined = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name):
                defined.add(name)
            case ast.Attribute(value=owner, attr=name) if is_private(name):
                (defined if is_self(owner) else used).add(name)
            case ast.Call(func=ast.Name("getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(str(name)), *_]):
                used.update(filter(is_private, [name]))
            case ast.Constant(str(text)) if PRIVATE_MODULE.match(text):
                used.add(text)
            case ast.Import(names=aliases):
                used.update(filter(PRIVATE_MODULE.match, (alias.name for alias in aliases)))
            case ast.ImportFrom(module=module, names=aliases):
                used.update(filter(PRIVATE_MODULE.match, (f"{module}.{alias.name}" for alias in aliases)))
    return used - defined


def test_no_other_module_of_the_harness_uses_a_private_name_of_torch():
    files = [file for file in HARNESS.rglob("*.py") if file != HARNESS / "torch_internals.py"]
    found = {str(file.relative_to(HARNESS)): private_names(file.read_text()) for file in files}
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from torch.utils._pytree import tree_map",
        "from torch.autograd.function import _SingleLevelFunction",
        "import torch._dynamo",
        "sys.modules.get('torch._dynamo')",
        "torch._C",
        "operator._schema",
        "getattr(tensor, '_local_tensor', tensor)",
        "optimizer.found_inf",
    ],
)
def test_each_way_to_use_a_private_name_is_found(source):
    assert private_names(source)


def test_the_check_names_what_is_missing_and_the_release(monkeypatch):
    torch_internals.check()
    monkeypatch.delattr(torch.nn.Module, "_apply")
    monkeypatch.setattr(torch.amp.GradScaler, "step", lambda scaler, optimizer: optimizer.grad_scale)
    message = f"torch {torch.__version__} has no torch.nn.Module._apply, torch.optim.Optimizer.found_inf, which"
    with pytest.raises(BadInput, match=re.escape(message)):
        torch_internals.check()
