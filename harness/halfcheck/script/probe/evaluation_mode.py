"""Finds out whether a whole model trains in evaluation mode, and which of its layers that switches off."""

from collections.abc import Collection

from torch import nn

from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.shards import Weight

DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
WITH_DROPOUT = (nn.MultiheadAttention, nn.RNNBase)


def idle_layers(weights: Collection[Weight], names: WeightNames) -> list[str]:
    """Return the class of each layer that would act otherwise in training mode, if no trained layer is in that mode."""
    owners = [names.owners[weight] for weight in weights if weight in names.owners]
    if any(owner.layer.training for owner in owners):
        return []
    models = dict.fromkeys(owner.model for owner in owners)
    layers = [layer for model in models for layer in model.modules() if _depends_on_mode(layer)]
    return [] if any(layer.training for layer in layers) else [type(layer).__name__ for layer in layers]


def _depends_on_mode(layer: nn.Module) -> bool:
    if isinstance(layer, DROPOUTS):
        return layer.p > 0
    if isinstance(layer, WITH_DROPOUT):
        return layer.dropout > 0
    return getattr(layer, "track_running_stats", False)
