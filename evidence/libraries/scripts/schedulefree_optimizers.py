"""Each schedule-free optimizer trains a small model of its own."""

from functools import partial

import schedulefree
import side_by_side


def build(kind, weights):
    optimizer = kind(weights, lr=0.01, weight_decay=0.01)
    optimizer.train()
    return optimizer


kinds = schedulefree.SGDScheduleFree, schedulefree.AdamWScheduleFree, schedulefree.RAdamScheduleFree
side_by_side.train([partial(build, kind) for kind in kinds])
