"""Run as a script: DeepSpeed's real scaler against the state machine, away from the judge's process."""

import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import conftest  # noqa: F401  # the seeded profile
from halfcheck import Scaling
from halfcheck.spec.scaler import ScalerModel
from halfcheck_strategies.deepspeed import adapters, startup


@given(
    st.integers(0, 6),
    st.integers(1, 5),
    st.integers(1, 3),
    st.booleans(),
    st.lists(st.booleans(), max_size=60),
)
def matches_deepspeed(power, interval, hysteresis, refill, overflows):
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

    policy = adapters.zero2.policy("fp16").scaler
    settings = Scaling(
        initial=2.0**power, interval=interval, hysteresis=hysteresis, refill_hysteresis=refill, floor=1.0
    )
    model = ScalerModel.start(settings, policy)
    real = DynamicLossScaler(2.0**power, interval, 1.0, hysteresis, refill)
    for overflow in overflows:
        try:
            real.update_scale(overflow)
        except Exception as error:
            assert overflow and model.exhausted and policy.floor_error in str(error)
            return
        assert not (overflow and model.exhausted)
        model = model.after(overflow)
        assert model.scale == real.cur_scale


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    startup.shim("cpu")
    startup.deepspeed.init_distributed("gloo")
    matches_deepspeed()
    print("the state machine matches")
