import math
import os
import subprocess
import sys

import torch
from hypothesis import given
from hypothesis import strategies as st

from halfcheck import ScalerPolicy, Scaling
from halfcheck.spec.scaler import ScalerModel
from tests.support.paths import ROOT


@given(st.integers(0, 16), st.integers(1, 5), st.lists(st.booleans(), max_size=40))
def test_matches_grad_scaler(power, interval, overflows):
    model = ScalerModel.start(Scaling(initial=2.0**power, interval=interval), ScalerPolicy())
    real = torch.amp.GradScaler("cpu", init_scale=2.0**power, growth_interval=interval)
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0)
    for overflow in overflows:
        optimizer.zero_grad()
        real.scale(weight.sum() * (math.inf if overflow else 1)).backward()
        real.step(optimizer)
        real.update()
        model = model.after(overflow)
        assert model.scale == real.get_scale()


def test_matches_deepspeeds_dynamic_loss_scaler(tmp_path):
    command = [sys.executable, ROOT / "tests" / "support" / "scaler_oracles.py"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "LOCAL_RANK": "0"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout.endswith("the state machine matches\n"), done.stderr


def test_stops_at_the_ceiling():
    scaler = ScalerModel.start(Scaling(initial=2.0, interval=1), ScalerPolicy(ceiling=4.0))
    assert scaler.after(False).after(False).scale == 4
