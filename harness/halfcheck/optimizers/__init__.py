"""One update rule for each kind of optimizer. Adding a kind takes a file, and a line in `RULES`."""

from halfcheck.optimizers.adam import Adam
from halfcheck.optimizers.rule import UpdateRule
from halfcheck.optimizers.sgd import Sgd
from halfcheck.spec.scenario import Optim

RULES: dict[str, type[UpdateRule]] = {"sgd": Sgd, "adam": Adam, "adamw": Adam}


def rule_for(settings: Optim) -> UpdateRule:
    return RULES[settings.kind](settings)
