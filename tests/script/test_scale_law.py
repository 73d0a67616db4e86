"""The loss scale changes nothing: on every way that a script may take from its loss to its optimizer."""

import pytest

from tests.support.launch import signatures
from tests.support.loops import ADAM, SCALED_STEP, STEP, line_of, write_loop
from tests.support.scripts import judge_script

BACKWARD = "scaler.scale(half_loss(batch)).backward()"
UNSCALE = "scaler.unscale_(optimizer)"
LOG_SCALE = "print(scaler.get_scale())"
NORM = "norm = math.sqrt(sum(w.grad.norm().item() ** 2 for w in weights))"
CACHE = [
    "x, y = batch",
    "embed = torch.autocast('cpu', torch.float16)(model[:2])",
    "with torch.no_grad(): cached = embed(x).float().requires_grad_()",
    "scaler.scale(F.cross_entropy(cached, y)).backward()",
]
SLOPES = "slopes = torch.autograd.grad(scaler.scale(loss := half_loss(batch)), weights, create_graph=True)"
PENALIZED = "scaler.scale(loss + 1e-3 * sum(each.square().sum() for each in slopes).sqrt()).backward()  # here"
IS_FINITE = "all(w.grad.isfinite().all() for w in weights)"
HEAD_ONLY = "optimizer = torch.optim.AdamW(model[4].parameters())"
SECOND_SCALER = [ADAM, "other = torch.amp.GradScaler('cpu', init_scale=256)"]
INJECTING = [
    ADAM,
    "class AddPenalty(torch.autograd.Function):",
    "    forward = staticmethod(lambda context, loss, penalty: loss.clone())",
    "    backward = staticmethod(lambda context, gradient: (gradient, torch.tensor(seed)))",
]
INJECTED = "scaler.scale(AddPenalty.apply(half_loss(batch), weights[0].square().mean())).backward()  # here"

# The body of each loop, and what comes before it.
RIGHT = {
    "limit from the private scale": ([BACKWARD, "clip(weights, 0.1 * scaler._scale.item())", SCALED_STEP], ADAM),
    "limit from the state": ([BACKWARD, "clip(weights, 0.001 * scaler.state_dict()['scale'])", SCALED_STEP], ADAM),
    "clipping through numbers": (
        [BACKWARD, NORM, "for w in weights: w.grad *= min(1, 0.1 * scaler.get_scale() / norm)", SCALED_STEP],
        ADAM,
    ),
    "normalizing after unscaling": (
        [BACKWARD, LOG_SCALE, UNSCALE, "for w in weights: w.grad /= w.grad.norm()", SCALED_STEP],
        ADAM,
    ),
    "a divisor that varies": ([BACKWARD, "for w in weights: w.grad /= 3 + step * step % 7", SCALED_STEP], ADAM),
    "noise at the scale's size": (
        [BACKWARD, "for w in weights: w.grad += 0.01 * scaler.get_scale() * torch.randn_like(w)", SCALED_STEP],
        ADAM,
    ),
    "a clamp that allows for the scale": (
        [BACKWARD, "limit = 0.01 * scaler.get_scale()", "for w in weights: w.grad.clamp_(-limit, limit)", SCALED_STEP],
        ADAM,
    ),
    "a linear hook": ([BACKWARD, SCALED_STEP], [ADAM, "weights[0].register_hook(lambda g: g / 7)"]),
    "a hook that reads the scale": (
        [BACKWARD, SCALED_STEP],
        [ADAM, "weights[0].register_hook(lambda g: g.clamp(max=0.01 * scaler.get_scale()))"],
    ),
    "a hook with a limit from before": (
        ["limit = 0.01 * scaler.get_scale()", BACKWARD, SCALED_STEP],
        [ADAM, "weights[0].register_hook(lambda g: g.clamp(-limit, limit))"],
    ),
    "cached gradients": (
        [
            *CACHE,
            "for part, slope in zip(x.chunk(2), cached.grad.chunk(2)):",
            "    (embed(part) * slope).sum().backward()",
            SCALED_STEP,
        ],
        ADAM,
    ),
    "a cached gradient as the root's": ([*CACHE, "embed(x).float().backward(cached.grad.clone())", SCALED_STEP], ADAM),
    "the scale as the root's gradient": (
        ["half_loss(batch).backward(scaler.scale(torch.ones(())))", SCALED_STEP],
        ADAM,
    ),
    "an unscaled penalty": (
        [SLOPES, "slopes = [each * (1 / scaler.get_scale()) for each in slopes]", PENALIZED, SCALED_STEP],
        ADAM,
    ),
    "an injected gradient that is scaled": (["seed = scaler.get_scale()", INJECTED, SCALED_STEP], INJECTING),
    "no step if the norm is not finite": (
        [
            BACKWARD,
            UNSCALE,
            "if clip(weights, 1.0).isfinite(): scaler.step(optimizer)",
            "scaler.update()",
            "optimizer.zero_grad()",
        ],
        ADAM,
    ),
    "a bare step after unscaling": (
        [BACKWARD, UNSCALE, f"if {IS_FINITE}: optimizer.step()", "scaler.update()", "optimizer.zero_grad()"],
        ADAM,
    ),
    "clearing on an overflow before the step": (
        [BACKWARD, UNSCALE, f"if not {IS_FINITE}: optimizer.zero_grad()", SCALED_STEP],
        ADAM,
    ),
    "gradients that are set aside and joined": (
        [
            BACKWARD,
            "kept = [w.grad for w in weights]",
            "optimizer.zero_grad()",
            BACKWARD,
            "for w, each in zip(weights, kept): w.grad += each",
            SCALED_STEP,
        ],
        ADAM,
    ),
    "a linear hook after accumulation": (
        [BACKWARD, SCALED_STEP],
        [ADAM, "for w in weights: w.register_post_accumulate_grad_hook(lambda w: setattr(w, 'grad', w.grad / 3))"],
    ),
    "a scaler for each model": (
        [
            BACKWARD,
            "other.scale(loss_of(twin, batch, torch.float16)).backward()",
            SCALED_STEP,
            "other.step(second); other.update(); second.zero_grad()",
        ],
        [*SECOND_SCALER, "twin = network()", "second = torch.optim.AdamW(twin.parameters())"],
    ),
    "clipping only what is stepped": ([BACKWARD, UNSCALE, "clip(model[4].parameters(), 0.1)", SCALED_STEP], HEAD_ONLY),
}
WRONG = {
    "clipping after an edit": (
        "clipped_while_scaled",
        [BACKWARD, "for w in weights: w.grad /= 2", "clip(weights, 1.0)  # here", SCALED_STEP],
        ADAM,
    ),
    "clipping with the scale logged": (
        "clipped_while_scaled",
        [LOG_SCALE, BACKWARD, "clip(weights, 100.0)  # here", SCALED_STEP],
        ADAM,
    ),
    "clipping through numbers": (
        "clipped_while_scaled",
        [BACKWARD, NORM, "for w in weights: w.grad *= min(1, 1 / norm)  # here", SCALED_STEP],
        ADAM,
    ),
    "a clamp": (
        "clipped_while_scaled",
        [BACKWARD, "for w in weights: w.grad.clamp_(-1, 1)  # here", SCALED_STEP],
        ADAM,
    ),
    "clipping weights that are not stepped": (
        "clipped_while_scaled",
        [BACKWARD, UNSCALE, "clip(weights, 1.0)  # here", SCALED_STEP],
        HEAD_ONLY,
    ),
    "a hook that clamps": (
        "clipped_while_scaled",
        [BACKWARD, SCALED_STEP],
        [ADAM, "weights[0].register_hook(lambda g: g.clamp(-1, 1))  # here"],
    ),
    "a hook that clamps, with the scale logged": (
        "clipped_while_scaled",
        [LOG_SCALE, BACKWARD, SCALED_STEP],
        [ADAM, "weights[0].register_hook(lambda g: g.clamp(-1, 1))  # here"],
    ),
    "a hook after accumulation": (
        "clipped_while_scaled",
        [BACKWARD, SCALED_STEP],
        [ADAM, "weights[0].register_post_accumulate_grad_hook(lambda w: setattr(w, 'grad', w.grad.sign()))  # here"],
    ),
    "a hook on a module": (
        "clipped_while_scaled",
        [BACKWARD, SCALED_STEP],
        [ADAM, "model[1].register_full_backward_hook(lambda module, given, _: (given[0].clamp(-0.1, 0.1),))  # here"],
    ),
    "a custom function that clamps": (
        "scale_dependent",
        [f"{BACKWARD}  # here", SCALED_STEP],
        [
            ADAM,
            "class Limit(torch.autograd.Function):",
            "    forward = staticmethod(lambda context, x: x.clone())",
            "    backward = staticmethod(lambda context, gradient: gradient.clamp(-0.1, 0.1))",
            "model[3].register_forward_hook(lambda module, given, output: Limit.apply(output))",
        ],
    ),
    "an overflow that is never cleared": ("left_over", [f"{BACKWARD}  # here", f"if {IS_FINITE}: {SCALED_STEP}"], ADAM),
    "weight decay by hand": (
        "scale_dependent",
        [BACKWARD, "for w in weights: w.grad += 0.05 * w.detach()  # here", SCALED_STEP],
        ADAM,
    ),
    "noise": (
        "scale_dependent",
        [BACKWARD, "for w in weights: w.grad += 0.01 * torch.randn_like(w)  # here", SCALED_STEP],
        ADAM,
    ),
    "a penalty on scaled gradients": ("scale_dependent", [SLOPES, PENALIZED, SCALED_STEP], ADAM),
    "a penalty with the first scale": (
        "scale_dependent",
        [SLOPES, "slopes = [each * inverse for each in slopes]", PENALIZED.replace("1e-3", "0.1"), SCALED_STEP],
        [ADAM, "inverse = 1 / scaler.get_scale()"],
    ),
    "an injected gradient": ("unscaled_loss", ["seed = 1.0", INJECTED, SCALED_STEP], INJECTING),
    "an injected gradient, with the scale logged": (
        "unscaled_loss",
        ["seed = 1.0", LOG_SCALE, INJECTED, SCALED_STEP],
        INJECTING,
    ),
    "an edit in place of unscaling": ("not_unscaled", [BACKWARD, "for w in weights: w.grad /= 2  # here", STEP], ADAM),
    "a pass after unscaling": ("not_unscaled", [BACKWARD, UNSCALE, f"{BACKWARD}  # here", SCALED_STEP], ADAM),
    "a cached gradient that is scaled again": (
        "not_unscaled",
        [*CACHE, "scaler.scale((embed(x) * cached.grad).sum() * 1e-4).backward()  # here", SCALED_STEP],
        ADAM,
    ),
    "a second root that is not scaled": (
        "unscaled_loss",
        ["torch.autograd.backward([scaler.scale(half_loss(batch)), half_loss(batch)])  # here", SCALED_STEP],
        ADAM,
    ),
    "two scalers for one optimizer": (
        "wrong_scaler",
        [BACKWARD, "other.scale(half_loss(batch)).backward()  # here", SCALED_STEP],
        SECOND_SCALER,
    ),
    "no update after an overflow": (
        "not_lowered",
        ["optimizer.zero_grad()", f"{BACKWARD}  # here", f"if {IS_FINITE}: {SCALED_STEP}"],
        ADAM,
    ),
    "no update, and every pass overflows": (
        "not_lowered",
        ["optimizer.zero_grad()", f"{BACKWARD}  # here", f"if {IS_FINITE}: {SCALED_STEP}"],
        [ADAM, "scaler = torch.amp.GradScaler('cpu', init_scale=2.0**30)"],
    ),
    "overflows that are hidden from the scaler": (
        "not_lowered",
        [BACKWARD, "for w in weights: w.grad.nan_to_num_(0, 0, 0)  # here", SCALED_STEP],
        ADAM,
    ),
    "an own scale that grows too soon": (
        "growth",
        [
            "(scale * half_loss(batch)).backward()  # here",
            "scale *= 1 + (step == 3)",
            "for w in weights: w.grad /= scale",
            STEP,
        ],
        [ADAM, "scale = 256"],
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_script_in_which_the_scale_changes_nothing_is_clean(tmp_path, name):
    result = judge_script(tmp_path, write_loop(tmp_path, *RIGHT[name]), strict=True)
    assert (result.code, result.cases["script"]["checks"]["gradient"]) == (0, "passed"), result.output
    assert "the run had none" not in result.output


@pytest.mark.parametrize("name", WRONG)
def test_a_script_in_which_it_changes_the_gradient_fails_at_that_line(tmp_path, name):
    signature, *parts = WRONG[name]
    script = write_loop(tmp_path, *parts)
    result = judge_script(tmp_path, script)
    assert (result.code, signatures(result)) == (1, {signature}), result.output
    assert line_of(script) in result.text("script")
    assert "Failed: 1 fault" in result.output


def test_an_edit_that_no_step_could_repeat_is_not_judged(tmp_path):
    result = judge_script(tmp_path, write_loop(tmp_path, *WRONG["a clamp"][1:]), provoke=False)
    assert (result.code, "whether the loss scale changes what the script does" in result.output) == (0, True)


def test_a_limit_far_below_the_scale_fails_without_a_repetition(tmp_path):
    script = write_loop(tmp_path, [LOG_SCALE, BACKWARD, "clip(weights, 1.0)", SCALED_STEP])
    assert signatures(judge_script(tmp_path, script, provoke=False)) == {"clipped_while_scaled"}


@pytest.mark.parametrize(("limit", "code"), [("0.1 * scaler.get_scale()", 0), ("0.1", 1)])
def test_a_gradient_is_repeated_on_all_ranks(tmp_path, limit, code):
    body = [BACKWARD, NORM, f"for w in weights: w.grad *= min(1, {limit} / norm)", SCALED_STEP]
    result = judge_script(tmp_path, write_loop(tmp_path, body, [ADAM, "model = parallel(model)"]), world_size=2)
    assert (result.code, "an earlier gradient" in result.output) == (code, True), result.output
