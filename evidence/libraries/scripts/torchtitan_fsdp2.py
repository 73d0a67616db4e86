"""torchtitan's Trainer trains a narrow Llama 3 debug model under FSDP2, on two ranks."""

import titan_on_cpu

titan_on_cpu.run("--model.flavor narrow --training.global_batch_size 8 --parallelism.data_parallel_shard_degree 2")
