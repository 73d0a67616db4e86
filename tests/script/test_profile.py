"""`halfcheck profile` names the line whose rounding costs most, and predicts what a real run then gives."""

import html
import runpy

import pytest
import torch

from halfcheck import cli
from tests.support.browser import CHROMIUM, shown_by_browser
from tests.support.loops import ADAM, SCALED_STEP, STEP, line_of, write_loop
from tests.support.paths import ROOT, SCRIPTS
from tests.support.scripts import check_warm, profile_warm

SCRIPT = ROOT / "evidence" / "profiles" / "kinds.py"
KINDS, measure = (runpy.run_path(str(SCRIPT))[name] for name in ("KINDS", "measure"))
DEAR = [name for name, kind in KINDS.items() if kind.has_dear_line]
PASS = "loss_of(model, batch).backward()"
SCALED_PASS = "scaler.scale(half_loss(batch)).backward()"
HALF_PASS = "F.cross_entropy(model(batch[0].bfloat16()).float(), batch[1]).backward()"
OFFSET = "loss_of(model, ((batch[0] + 300).bfloat16().float() - 300, batch[1])).backward()  # here"


@pytest.fixture(autouse=True)
def one_thread():
    """The scripts run on one thread, and a CPU's layer norm rounds its sums otherwise on more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def is_near(predicted, real, factor=2):
    return all(1 / factor <= predicted[key] / real[key] <= factor for key in ("whole", "worst"))


def one_line(result):
    return " ".join(result.text.split())


def signatures(result):
    return [each.signature[0] for each in result.warnings]


@pytest.mark.parametrize("kind", DEAR)
def test_the_dear_line_is_ranked_first_and_its_fix_is_predicted(tmp_path, kind):
    result, profile = profile_warm(tmp_path, "--steps", 1, SCRIPT, kind)
    (gradient,) = profile["gradients"]
    dearest = gradient["places"][0]
    assert dearest["source"].endswith("# dear") or "backward passes" in dearest["place"], result.text
    assert dearest["share"] > 0.8 and dearest["dtypes"] == ["bf16"]
    assert is_near(gradient["distance"], measure(kind, "bf16"), 1.05)
    assert is_near(dearest["without"], measure(kind, "bf16", fixed=True))
    assert (result.exit_code, signatures(result)) == (0, ["costly_rounding"]), result.text


@pytest.mark.parametrize("kind", ["rotary", "buffer", "variance"])
def test_run_warns_with_the_line_and_not_once_it_is_fixed(tmp_path, kind):
    result, _ = check_warm(tmp_path, SCRIPT, kind)
    (warning,) = result.warnings
    assert warning.signature == ("costly_rounding",) and "# dear`" in warning.text
    assert f"and {100 * measure(kind, 'bf16')['worst']:.2g}% in model." in one_line(result)
    assert check_warm(tmp_path, SCRIPT, kind, "--fixed", strict=True)[0].exit_code == 0


@pytest.mark.parametrize(
    "kind, own, other",
    [
        ("transformer", "fp32", "bf16"),
        ("transformer", "fp32", "fp16"),
        ("rotary", "bf16", "fp16"),
        ("plain", "fp16", "bf16"),
    ],
)
def test_another_format_is_predicted(tmp_path, kind, own, other):
    _, profile = profile_warm(tmp_path, "--steps", 1, "--as", other, SCRIPT, kind, "--precision", own)
    (gradient,) = profile["gradients"]
    real = measure(kind, other, scale=gradient["ranges"]["scale"] if other == "fp16" else 1.0)
    assert gradient["dtype"] == other and is_near(gradient["distance"], real, 1.3)
    assert profile["is_autocast_forced"] == (own == "fp32")


def test_a_script_in_fp32_is_told_of_the_option(tmp_path):
    result, profile = profile_warm(tmp_path, SCRIPT, "plain", "--precision", "fp32")
    assert (result.exit_code, profile["gradients"]) == (0, []) and "--as bf16 or --as fp16" in one_line(result)


def test_the_line_that_every_layer_runs_is_one_place(tmp_path):
    before = [
        "class Block(nn.Linear):",
        "    def forward(self, x): return (super().forward(x) + 100).float() - 100  # here",
        "model = nn.Sequential(*(Block(9, 9) for _ in range(3)), nn.Linear(9, 5)); weights = list(model.parameters())",
        ADAM,
    ]
    script = write_loop(tmp_path, [PASS, STEP], before)
    result, profile = profile_warm(tmp_path, script.name)
    dearest = profile["gradients"][0]["places"][0]
    assert (dearest["place"], dearest["modules"]) == (line_of(script), ["model.0", "model.1", "model.2"])
    assert "in model.*" in result.text and not dearest["is_weightless"]


def test_a_constant_whose_source_has_been_overwritten_stays_a_constant(tmp_path):
    body = [
        "x = batch[0] + 300",
        "rounded = x.bfloat16()",
        "x.zero_()",
        "loss_of(model, (rounded - 300, batch[1])).backward()",
    ]
    result, profile = profile_warm(tmp_path, write_loop(tmp_path, [*body, STEP]).name)
    assert profile["gradients"][0]["distance"]["worst"] < 0.02 and not result.warnings


def test_a_profile_says_that_it_keeps_the_choices_of_a_max(tmp_path):
    body = ["with torch.autocast('cpu'):", "    loss = model(batch[0]).max(1).values.float().mean()", "loss.backward()"]
    result, _ = profile_warm(tmp_path, write_loop(tmp_path, [*body, STEP]).name)
    assert "is held to the script's choices" in one_line(result) and "that tip the other way" in one_line(result)


def test_a_frozen_layer_is_profiled(tmp_path):
    before = ["frozen = nn.Linear(9, 9).requires_grad_(False); frozen.bias += 200", ADAM]
    body = ["with torch.no_grad(), torch.autocast('cpu'):", "    x = frozen(batch[0])  # here"]
    script = write_loop(tmp_path, [*body, "loss_of(model, (x.float() - 200, batch[1])).backward()", STEP], before)
    dearest = profile_warm(tmp_path, script.name)[1]["gradients"][0]["places"][0]
    assert (dearest["place"], dearest["modules"], dearest["is_weightless"]) == (line_of(script), ["frozen"], True)


def test_a_sum_over_the_ranks_in_half_is_a_place(tmp_path):
    before = [
        "from torch.distributed import fsdp; join_ranks()",
        "model = nn.Linear(64, 1, bias=False)",
        "mesh = torch.distributed.init_device_mesh('cpu', (2,))",
        "fsdp.fully_shard(model, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))",
        "optimizer = torch.optim.AdamW(model.parameters())",
    ]
    body = [
        "x = torch.randn(8, 64, generator=torch.Generator().manual_seed(step + 99 * RANK))",
        "model(x).sum().backward()",
    ]
    _, profile = profile_warm(tmp_path, "--world-size", 2, write_loop(tmp_path, [*body, STEP], before).name)
    (reduction,) = (each for each in profile["gradients"][0]["places"] if "over the ranks" in each["place"])
    assert 1e-3 < reduction["alone"]["whole"] < 2**-7


@pytest.mark.parametrize("same_batch, words", [(True, "Its error is a bias"), (False, "Its error points another way")])
def test_a_bias_is_told_from_noise(tmp_path, same_batch, words):
    body = ["batch = next(batches())" if same_batch else "pass", OFFSET, STEP]
    before = ["model.eval()", "optimizer = torch.optim.SGD(weights, 1e-4)"]
    result, _ = profile_warm(tmp_path, write_loop(tmp_path, body, before).name)
    assert words in one_line(result) or (not same_batch and "Its error looks like noise" in one_line(result)), (
        result.text
    )


@pytest.mark.parametrize("options, body", [(["--as", "fp16"], [PASS, STEP]), ([], [SCALED_PASS, SCALED_STEP])])
def test_an_activation_beyond_fp16_is_named(tmp_path, options, body):
    script = write_loop(tmp_path, body, ["model[0].weight.data *= 1e5", ADAM])
    result, profile = profile_warm(tmp_path, *options, script.name)
    assert "does not survive in fp16: model." in one_line(result), result.text
    layers = {layer["name"]: layer for layer in profile["overflow"]["layers"]}
    assert layers["model.0"]["activations"]["headroom"] < 0 < layers["model.4"]["activations"]["headroom"]


@pytest.mark.parametrize("function, survives", [("torch.tanh(cube)", True), ("1e5 / (cube.abs() + 1e5)", False)])
def test_an_overflow_counts_only_if_it_changes_the_gradient(tmp_path, function, survives):
    body = [
        "with torch.autocast('cpu'):",
        "    logits = model(batch[0])",
        "    cube = (batch[0][:, :5].bfloat16() * 40) ** 3",
        f"F.cross_entropy(logits.float() * {function.replace('cube', 'cube.float()')}, batch[1]).backward()",
    ]
    result, profile = profile_warm(tmp_path, "--as", "fp16", write_loop(tmp_path, [*body, STEP]).name)
    assert (profile["overflow"] is None, "absorbs the infinity" in one_line(result)) == (survives, survives)


def test_the_gradients_of_half_weights_limit_the_scale(tmp_path):
    before = ["model = nn.Linear(1, 1, bias=False).bfloat16()", "optimizer = torch.optim.SGD(model.parameters(), 1e-3)"]
    body = ["model(torch.full((4, 1), 500).bfloat16()).float().mean().backward()", STEP]
    _, profile = profile_warm(tmp_path, write_loop(tmp_path, body, before).name)
    assert profile["gradients"][0]["ranges"]["highest_scale"] == 128  # the weight's gradient is 500


def test_the_scales_that_are_said_to_work_do(tmp_path):
    def run(scale):
        body = ["scaler.scale(half_loss(batch) * 1e-6).backward()", SCALED_STEP]
        script = write_loop(tmp_path, body, [f"scaler = torch.amp.GradScaler('cpu', {scale})", ADAM])
        return profile_warm(tmp_path, "--no-provoke", "--steps", 1, script.name)

    low = run(16)[1]["gradients"][0]
    ranges = low["ranges"]
    assert max(layer["gradients"]["flushed"] for layer in ranges["layers"] if layer["gradients"]) > 0.01
    assert low["distance"]["whole"] > 0.01 > 5 * run(ranges["lowest_scale"])[1]["gradients"][0]["distance"]["whole"]
    assert "skip step" not in run(ranges["highest_scale"])[0].text
    assert "skip step 1" in one_line(run(2 * ranges["highest_scale"])[0])


def test_weights_and_moments_in_half_are_listed_with_the_end_of_the_schedule(tmp_path):
    before = ["model.bfloat16()", ADAM, "schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 500, 2e-5)"]
    result, profile = profile_warm(tmp_path, write_loop(tmp_path, [HALF_PASS, STEP, "schedule.step()"], before).name)
    state = {(each["kind"], each["name"]): each for each in profile["state"]}
    gain, matrix = state["weight", "model.3.weight"], state["weight", "model.4.weight"]
    assert (gain["lost"], gain["depends_on_size"], matrix["depends_on_size"]) == (1, False, True)
    assert matrix["lost"] < 0.2 and matrix["lost_at_end"] > 0.7 and matrix["end_rate"] == pytest.approx(2e-5)
    assert state["exp_avg", "model.4.weight"]["lost"] < 0.01 and state["exp_avg_sq", "model.4.weight"]["lost"] > 0.5
    assert "depends on the model's size" in one_line(result)


@pytest.mark.parametrize(
    "update",
    [
        "for own, weight in pairs: own.lerp_(weight.to(own.dtype), 1 - decay)",
        "for own, weight in pairs: own.data.mul_(decay).add_(weight.data, alpha=1 - decay)",
        "for own, weight in pairs: own.copy_(decay * own.float() + (1 - decay) * weight)",
        "for own, weight in pairs: own.sub_((1 - decay) * (own - weight))",
        "for own, weight in pairs: own.data = decay * own.data + (1 - decay) * weight.to(own.dtype)",
        "torch._foreach_lerp_(list(average.parameters()), [each.to(dtype) for each in weights], 1 - decay)",
    ],
)
def test_a_moving_average_in_half_is_found_however_it_is_spelled(tmp_path, update):
    def warnings(dtype, decay):
        before = [
            f"dtype, decay = torch.{dtype}, {decay}",
            "average = copy.deepcopy(model).requires_grad_(False).to(dtype)",
            "pairs = list(zip(average.parameters(), weights))",
            ADAM,
        ]
        script = write_loop(tmp_path, [PASS, STEP, "with torch.no_grad():", f"    {update}  # here"], before)
        return [each.text for each in check_warm(tmp_path, script)[0].warnings], line_of(script)

    (warning,), line = warnings("bfloat16", 0.999)
    assert f"the moving average at {line} is kept in bf16" in warning and "average.0.weight" in warning
    assert warnings("float32", 0.999)[0] == warnings("bfloat16", 0.5)[0] == []


@pytest.mark.slow
@pytest.mark.parametrize("script, words", [("with_deepspeed.py", ["3"]), ("with_fsdp.py", ["fsdp1"])])
def test_a_sharded_script_is_profiled(tmp_path, script, words):
    result, profile = profile_warm(tmp_path, "--world-size", 2, "--no-provoke", SCRIPTS / script, *words)
    (gradient,) = profile["gradients"]
    assert result.exit_code == 0 and is_near(gradient["replayed"], gradient["distance"]), result.text


def test_a_format_that_is_none_is_refused(capsys):
    with pytest.raises(SystemExit):
        cli.main(["profile", "--as", "fp8", "train.py"])
    assert "choose from" in capsys.readouterr().err


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
@pytest.mark.slow
def test_the_page_marks_the_line_and_text_stays_text(tmp_path):
    hostile = "</pre><img src=x onerror=alert(1)>"
    profile_warm(tmp_path, write_loop(tmp_path, [f"{OFFSET} {hostile}", STEP]).name)
    shown = shown_by_browser(tmp_path / "report" / "profile.html", tmp_path)
    assert f"{html.escape(hostile)}</mark>" in shown and "<img" not in shown and "nan" not in shown
    assert shown.count("<svg") > 6 and "Cost by layer" in shown


@pytest.mark.parametrize(("function", "is_said"), [("abs", True), ("square", False)])
def test_a_profile_says_when_a_kink_could_make_a_place_look_dear(tmp_path, function, is_said):
    body = ["with torch.autocast('cpu'): scores = model(batch[0])", f"scores.float().{function}().mean().backward()"]
    result, _ = profile_warm(tmp_path, "--steps", 1, write_loop(tmp_path, [*body, STEP], ADAM))
    assert (result.exit_code, "The script has kinks" in one_line(result)) == (0, is_said), result.text
