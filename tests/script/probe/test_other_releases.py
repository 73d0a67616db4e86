"""A release of torch or of a framework that lacks a name gives no verdict, and the script is not blamed."""

import os

from halfcheck import check_script
from tests.support.loops import ENV, write
from tests.support.paths import SCRIPTS
from tests.support.scripts import judge_script

# Loads the plug-in again, as if it had first met a torch without the class.
WITHOUT_FSDP2_CLASS = """\
import torch.distributed.fsdp
from halfcheck.script.probe import patches
del torch.distributed.fsdp._fully_shard._fsdp_param.FSDPParam
patches.attach(torch.distributed.fsdp)
"""
WITHOUT_A_PRIVATE_NAME = """\
import sys, wrapt
def remove(module):
    del sys.modules["torch"]._C._DisableAutocast
wrapt.register_post_import_hook(remove, "halfcheck.errors")
"""


def test_a_missing_private_name_of_torch_is_named(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(WITHOUT_A_PRIVATE_NAME)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), ENV["PYTHONPATH"]])}
    result = check_script([write(tmp_path)], cwd=tmp_path, env=env)
    text = " ".join(result.text.split())
    assert (result.exit_code, "has no torch._C._DisableAutocast" in text, "exited" in text) == (5, True, False), text


def test_a_script_that_never_shards_does_not_need_fsdps_private_names(tmp_path):
    result = judge_script(tmp_path, write(tmp_path, WITHOUT_FSDP2_CLASS))
    assert result.code == 0, result.output


def test_a_script_that_shards_is_told_which_name_is_missing(tmp_path):
    (tmp_path / "train.py").write_text(WITHOUT_FSDP2_CLASS + (SCRIPTS / "with_fsdp.py").read_text())
    result = judge_script(tmp_path, "train.py", world_size=1)
    assert (result.code, "FSDPParam.init_unsharded_param, which" in result.output) == (5, True), result.output


def test_an_attribute_that_only_the_plug_in_reads_is_not_the_scripts_fault(tmp_path):
    before = """
    import accelerate
    accelerator = accelerate.Accelerator(cpu=True)
    del accelerate.Accelerator.mixed_precision
    model = accelerator.prepare(model)
    """
    result = judge_script(tmp_path, write(tmp_path, before))
    assert (result.code, "Accelerator.prepare does not fit this release" in result.output) == (5, True), result.output


def test_an_attribute_error_inside_a_wrapped_method_is_the_scripts_own(tmp_path):
    before = """
    import accelerate
    accelerate.Accelerator(cpu=True).backward(1.0)
    """
    result = judge_script(tmp_path, write(tmp_path, before))
    assert (result.code, "no attribute 'backward'" in result.output) == (5, True), result.output
    assert "does not fit this release" not in result.output
