"""Real ZeRO-2 with a wrong factor on its gradient."""

from halfcheck_strategies.deepspeed import DeepSpeed


class OffBy(DeepSpeed):
    def __init__(self, factor):
        super().__init__(stage=2)
        self.factor = factor

    def step(self, batches):
        for batch in batches:
            self.engine.backward(self.engine(self.job.to_half(batch)) * self.factor)
            self.engine.step()


five_percent_off = OffBy(1.05)
twenty_percent_off = OffBy(0.8)
