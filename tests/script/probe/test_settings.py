"""Settings and calls of a script that must not change its verdict, or the words of it."""

import pytest

from tests.support.loops import write
from tests.support.paths import SCRIPTS
from tests.support.scripts import judge_script


@pytest.mark.parametrize("setting", ["torch.backends.cuda.matmul.fp32_precision", "torch.backends.fp32_precision"])
def test_a_script_may_ask_for_tf32_through_the_new_interface_and_keeps_its_setting(tmp_path, setting):
    script = write(tmp_path, f"{setting} = 'tf32'", inside="assert torch.backends.cuda.matmul.fp32_precision == 'tf32'")
    result = judge_script(tmp_path, script)
    assert (result.code, result.cases["script"]["checks"]["gradient"]) == (0, "passed"), result.output


@pytest.mark.parametrize("saved", [False, True])
def test_an_engine_has_loaded_a_checkpoint_only_if_it_found_one(tmp_path, saved):
    source = (SCRIPTS / "with_deepspeed.py").read_text().partition("for x, y in batches():")[0]
    lines = [
        "from halfcheck.script.probe import patches",
        "engine.save_checkpoint('checkpoint')" if saved else "",
        "engine.load_checkpoint('checkpoint')",
        "print('loaded:', patches._probe().frameworks.engine(optimizer).loaded, flush=True)",
    ]
    (tmp_path / "train.py").write_text(source + "\n".join(lines))
    assert f"loaded: {saved}" in judge_script(tmp_path, "train.py", "1", world_size=1).output
