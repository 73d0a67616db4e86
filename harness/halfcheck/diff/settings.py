"""Lists the versions and settings in which two runs differ, whether or not those matter."""

from halfcheck.diff.runs import ReportedRun
from halfcheck.diff.stages.clipping import describe_clip
from halfcheck.diff.walk import Walk
from halfcheck.report.fingerprint import StoredStep
from halfcheck.words import some

SEEN = ("framework", "ranks", "mesh", "precision", "accumulation")  # of the lines under "What halfcheck saw"


def differences(walk: Walk) -> dict[str, tuple[str, str]]:
    ones, twos = _of_run(walk.one), _of_run(walk.two)
    for pair in walk.pairs[:1]:
        ones, twos = ones | _of_step(pair.one.step), twos | _of_step(pair.two.step)
        for key, (one, two) in _hyperparameters(pair.one.step, pair.two.step).items():
            ones[key], twos[key] = one, two
        # A schedule is described from a run's own first step on, and only in full where it could be followed.
        courses = [_seen(side.run).get("schedule", "") for side in pair.sides]
        if pair.one.step.number == pair.two.step.number and not any("not known" in course for course in courses):
            ones["schedule"], twos["schedule"] = (course or "none" for course in courses)
    keys = (key for key in {**ones, **twos} if ones.get(key) != twos.get(key))
    return {key: (ones.get(key, "none"), twos.get(key, "none")) for key in keys}


def _seen(run: ReportedRun) -> dict[str, str]:
    return {label: text for label, _, text in (note.partition(": ") for note in run.report["environment"]["notes"])}


def _of_run(run: ReportedRun) -> dict[str, str]:
    environment, seen = run.report["environment"], _seen(run)
    found = {**environment["versions"], "hardware": environment["hardware"]}
    found |= {label: seen[label] for label in SEEN if label in seen}
    if "precision" in found:  # the scale that counts is that of the step from which the runs are compared
        found["precision"] = found["precision"].partition(" of ")[0]
    found["compiled"] = "yes" if "compiled" in seen else "no"
    if run.fingerprint.seed is not None:
        found["seed"] = str(run.fingerprint.seed)
    return found


def _of_step(step: StoredStep) -> dict[str, str]:
    found = {"clipping": describe_clip(step), "optimizer": some(dict.fromkeys(each.optimizer for each in step.groups))}
    if step.edited_at:
        found["gradients changed by hand"] = "yes"
    if step.loss_scale:
        found["loss scale"] = f"{step.loss_scale:g}"
    return found


def _hyperparameters(one: StoredStep, two: StoredStep) -> dict[str, tuple[str, str]]:
    """Return the values in all parameter groups of each setting that both runs' optimizers have."""

    def values(step: StoredStep, key: str) -> str:
        return some(sorted({group.settings[key] for group in step.groups if key in group.settings}))

    keys = dict.fromkeys(key for group in one.groups for key in group.settings if values(two, key))
    return {key: (values(one, key), values(two, key)) for key in keys}
