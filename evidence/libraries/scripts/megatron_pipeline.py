"""Megatron-Core trains its GPT in bf16 under pipeline parallelism, on two ranks."""

import megatron_on_cpu

megatron_on_cpu.run(pipeline=2)
