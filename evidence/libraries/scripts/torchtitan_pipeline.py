"""torchtitan's Trainer trains the Llama 3 debug model in a pipeline, on two ranks."""

import titan_on_cpu

titan_on_cpu.run("--model.flavor debugmodel --parallelism.pipeline_parallel_degree 2")
