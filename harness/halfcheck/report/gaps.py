"""Lists what a run did not test, so that its verdict is not taken for more than it is."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from halfcheck.report import pairs
from halfcheck.report.document import Report
from halfcheck.report.faults import counted, short_reason
from halfcheck.spec.policy import FEATURES, PRACTICES, SCALER_FEATURES
from halfcheck.words import some

NOUNS = {
    "clip_norm": "clipping by norm",
    "clip_value": "clipping by value",
    "scheduler": "a learning-rate scheduler",
    "resume": "saving and loading a checkpoint",
    "half_init": "creating the model in the framework's context",
    "own_adam": "an Adam kernel of its own",
    "static_scale": "a fixed loss scale",
    "scaler_off": "fp16 without a scaler",
    "scaler_pickle": "pickling the scaler",
    "hysteresis": "overflows that keep the scale",
    "floor": "a lowest scale",
}


def of(report: Report) -> list[str]:
    environment, cases = report["environment"], report["cases"]
    found = list(environment.get("not_tested", ()))
    where = defaultdict(list)
    for case in cases:
        if case["status"] == "skipped":
            where[f"Skipped: {short_reason(case['reason'] or '')}"].append(case["id"])
        for what in case.get("not_tested", ()):
            where[what].append(case["id"])
    found += [f"{what} ({counted(len(ids), 'case')}: {some(ids, 2)})" for what, ids in where.items()]
    found += pairs.gaps(report)
    found += _undeclared(report)
    ran = Counter(case["strategy"] for case in cases if case["status"] != "skipped")
    if idle := [name for name in report["strategies"] if not ran[name]]:
        found.append(f"no case ran on {some(idle, 6)}")
    if environment["not_installed"]:
        found.append(f"not installed: {', '.join(environment['not_installed'])}")
    return [what[:1].upper() + what[1:] for what in found]


def _undeclared(report: Report) -> Iterator[str]:
    """Yield a line for each set of strategies that lacks the same features."""
    lacking: dict[str, dict[str, None]] = defaultdict(dict)
    for name, precision in sorted({(case["strategy"], case["precision"]) for case in report["cases"]}):
        policy = report["strategies"].get(name, {}).get("policies", {}).get(precision)
        if policy is None:
            continue
        for feature in FEATURES:
            if feature not in policy.get("features", ()) and (policy.get("scaler") or feature not in SCALER_FEATURES):
                lacking[f"{NOUNS[feature]} ({feature})"][name] = None
        if left_out := [feature for feature in PRACTICES if feature not in policy.get("features", ())]:
            lacking[f"further features ({', '.join(left_out)})"][name] = None
        if not policy.get("scaler") and not policy.get("skips_without_scaler"):
            lacking["skipping a step that is not finite, where there is no scaler"][name] = None
    together = defaultdict(list)
    for what, names in lacking.items():
        together[tuple(names)].append(what)
    for strategies, features in together.items():
        yield f"not declared by {some(strategies, 6)}: {'; '.join(features)}"
