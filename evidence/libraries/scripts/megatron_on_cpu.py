"""Trains Megatron-Core's GPT with its own schedules, DDP and optimizer, on the CPU with gloo."""
# ruff: noqa: E402

from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch

# Megatron-Core names CUDA wherever it makes a tensor or forks a random state, and has no setting for another device.
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda *_: None
torch.Tensor.cuda = lambda tensor, *_, **__: tensor


class CudaIsTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.type and len(args) == 1:
            return function(*args).replace("torch.", "torch.cuda.")
        return function(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))


from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

VOCABULARY, LENGTH, ROWS, MICRO_BATCHES = 64, 8, 2, 2


def loss_of(losses):
    return losses.mean(), {}


def forward_step(batches, model):
    tokens = next(batches)
    positions = torch.arange(LENGTH).expand(ROWS, -1)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    return model(tokens[:, :-1], positions, future, labels=tokens[:, 1:]), loss_of


def run(tensor=1, pipeline=1):
    torch.distributed.init_process_group("gloo")
    tracker = mock.Mock(fork=lambda *_: nullcontext())
    with CudaIsTheCpu(), mock.patch.object(tensor_parallel, "get_cuda_rng_tracker", lambda: tracker):
        parallel_state.initialize_model_parallel(tensor, pipeline)
        torch.manual_seed(0)
        config = TransformerConfig(
            num_layers=2,
            hidden_size=32,
            num_attention_heads=4,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            tensor_model_parallel_size=tensor,
            pipeline_model_parallel_size=pipeline,
            use_cpu_initialization=True,
            bf16=True,
            params_dtype=torch.bfloat16,
            pipeline_dtype=torch.bfloat16,
            batch_p2p_sync=False,
            finalize_model_grads_func=finalize_model_grads,
        )
        ends = {
            "pre_process": parallel_state.is_pipeline_first_stage(),
            "post_process": parallel_state.is_pipeline_last_stage(),
        }
        gpt = GPTModel(
            config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH, share_embeddings_and_output_weights=True, **ends
        )
        model = DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), gpt.bfloat16())
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-2, bf16=True, params_dtype=torch.bfloat16), [model])
        data = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
        batches = iter(partial(torch.randint, VOCABULARY, (ROWS, LENGTH + 1), generator=data), ...)
        for _ in range(30):
            model.zero_grad_buffer()
            optimizer.zero_grad()
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=batches,
                model=model,
                num_microbatches=MICRO_BATCHES,
                seq_length=LENGTH,
                micro_batch_size=ROWS,
            )
            optimizer.step()
    torch.distributed.destroy_process_group()
