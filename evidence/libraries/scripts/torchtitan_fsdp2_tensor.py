"""torchtitan's Trainer trains the Llama 3 debug model under FSDP2 and tensor parallelism, on four ranks."""

import titan_on_cpu

titan_on_cpu.run("--model.flavor debugmodel --parallelism.tensor_parallel_degree 2")
