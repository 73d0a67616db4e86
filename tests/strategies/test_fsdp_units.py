from types import SimpleNamespace

import torch
from torch import nn

from halfcheck.suite.catalog.workloads.language import Experts, Llama
from halfcheck_strategies.fsdp import units as fsdp_units


def units(model):
    job = SimpleNamespace(model=lambda: model, scenario=SimpleNamespace(workload="mine.py:build"))
    names = {module: name for name, module in model.named_modules()}
    return sorted(names[unit] for unit in fsdp_units.units(job))


def test_the_classes_that_a_model_names_are_its_units():
    model = Llama(Experts, layers=2)
    assert units(model) == ["blocks.0", "blocks.1"]
    model._no_split_modules = ["Attention"]
    assert units(model) == ["blocks.0.attention", "blocks.1.attention"]


def test_without_names_blocks_are_found_and_experts_are_not():
    model = Llama(Experts, layers=2)
    model._no_split_modules = None
    assert units(model) == ["blocks.0", "blocks.1"]
    assert units(Experts()) == []
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 2)
    assert units(nn.Sequential(nn.Sequential(nn.Linear(8, 8)), encoder)) == ["1.layers.0", "1.layers.1"]


def test_a_block_that_shares_a_weight_stays_with_the_root():
    model = Llama(Experts, layers=2)
    model.blocks[1].mlp_norm.weight = model.norm.weight
    assert units(model) == ["blocks.0"]


def test_a_hand_written_norm_of_any_name_marks_a_block():
    class Rms(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(8))

    model = Llama(Experts, layers=1)
    model._no_split_modules = None
    model.blocks[0].attention_norm, model.blocks[0].mlp_norm = Rms(), Rms()
    assert units(model) == ["blocks.0"]
