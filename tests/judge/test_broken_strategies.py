from dataclasses import replace

import pytest

import broken
from halfcheck import Scaling
from halfcheck.judge.checks import SIGNATURES, TABLE
from halfcheck.judge.gradient import across_ranks
from tests.support.paths import STRATEGIES
from tests.support.rig import BY_NAME


@pytest.mark.parametrize("name", broken.ALL)
def test_is_caught_by_the_check_meant_for_it(rig, name):
    check, signature, scenario, precision = broken.ALL[name].caught
    findings = rig.verdict(f"{STRATEGIES / 'broken.py'}:{name}", scenario, precision).findings
    assert (check, (signature,)) in [(each.check, each.signature) for each in findings], list(map(str, findings))


@pytest.mark.parametrize("where", sorted({kind.caught[2:] for kind in broken.ALL.values()}), ids="-".join)
def test_the_unbroken_base_passes_the_same_scenario(rig, where):
    bases = dict.fromkeys(("strong_decay", "stochastic_rounding"), f"{STRATEGIES / 'pure_half.py'}:Stochastic")
    bases["rmsprop"] = "native_amp"
    strategy = (bases | {"half_init": "fabric_amp", "hysteresis": "deepspeed_zero2", "export": "fsdp2"}).get(
        where[0], "apex_o2"
    )
    findings = rig.verdict(strategy, *where).findings
    assert [str(each) for each in findings if each.signature != ("growth",) or strategy == "apex_o2"] == []


def test_every_signature_has_a_broken_strategy():
    # test_faults.py has the strategies that crash and hang. test_workloads.py has the workloads with no reference.
    elsewhere = {("run", name) for name in ("raised", "died", "hung", "mismatch", "no_reference")}
    # These need a script's loop, or a scale that is lowered between the passes and the step, as only such a loop can.
    elsewhere |= {("gradient", "backoff"), ("gradient", "cleared"), ("skip", "always_skipped")}
    elsewhere |= {("update", "replaced_weights"), ("update", "swallowed")}
    elsewhere |= {("gradient", "added_term_summed")}  # the stock Trainer shows it, in test_practices.py
    # tests/script has a wrong script for each of these, which only a script's loop can show.
    of_scripts = ("miscompiled", "recomputed", "scale_dependent", "uneven_ranks", "wrong_backward", "wrong_scaler")
    elsewhere |= {("gradient", name) for name in of_scripts}
    elsewhere |= {("gradient", name) for name in across_ranks.SIGNATURES}  # tests/script/test_parallel.py
    elsewhere |= {("update", name) for name in ("climbs", "decay_ignored", "never_moves", "rate_ignored")}
    elsewhere |= {("precision", "fp8_scale")}  # test_torchao.py has the broken twins of that strategy
    elsewhere |= {(row.column, name) for row in TABLE if row.warns for name in row.signatures}
    every = {(check, name) for check, names in SIGNATURES.items() for name in names}
    assert {kind.caught[:2] for kind in broken.ALL.values()} == every - elsewhere


def test_a_failure_names_step_parameter_and_cause(rig):
    first = rig.verdict("deepspeed_zero2", "growth").findings[0]
    assert (first.check, first.step, first.rank) == ("gradient", 3, 0)
    assert first.parameter.startswith("layers.")
    assert "0.5 of the true gradient, on the step where the scale grew" in first.message


def test_a_second_fault_on_a_growth_step_is_not_taken_for_the_known_one(rig):
    findings = rig.verdict(f"{STRATEGIES / 'faulty.py'}:GrowthAndMore", "growth").findings
    assert [each.signature for each in findings] == [("unexplained",)]


def test_a_gradient_that_goes_wrong_between_two_layers_is_placed_there(rig):
    (finding,) = rig.verdict(f"{STRATEGIES / 'faulty.py'}:HalvesBetweenLayers", "sgd").findings
    assert "; 0.bias is the last weight in the forward pass whose gradient is wrong" in finding.message
    assert "that of 2.weight, which comes after it, is right" in finding.message


def test_clipping_every_element_while_scaled_is_not_taken_for_an_unscaled_loss(rig):
    scenario = replace(BY_NAME["clip_value"], clip_value=2**-8, optimizer=replace(BY_NAME["sgd"].optimizer, lr=2**6))
    findings = rig.verdict(f"{STRATEGIES / 'broken.py'}:ClipsValuesBeforeUnscaling", scenario).findings
    assert {each.signature for each in findings} == {("clipped_while_scaled",)}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_twice_the_stated_sensitivity_is_caught(rig, precision):
    stated = rig.verdict("apex_o2", "transformer", precision).sensitivity
    scenario = replace(BY_NAME["transformer"], about=str(1 + 2 * stated))
    findings = rig.verdict(f"{STRATEGIES / 'faulty.py'}:OffByAbout", scenario, precision).findings
    assert [each.check for each in findings] == ["gradient"]


def test_a_run_that_skips_every_step_is_not_a_pass(rig):
    findings = rig.verdict("apex_o2", replace(BY_NAME["sgd"], scaling=Scaling(initial=2.0**40))).findings
    assert [each.signature for each in findings] == [("nothing_judged",)]
    assert "the gradient at the output of 2" in findings[0].message
