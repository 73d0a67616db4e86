"""Megatron-Core trains its GPT in bf16 under tensor parallelism, on two ranks."""

import megatron_on_cpu

megatron_on_cpu.run(tensor=2)
