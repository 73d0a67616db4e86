"""Reads whole masters, moments and the scale out of a DeepSpeed engine."""

from typing import Any

import torch
import torch.distributed as dist

from halfcheck import Piece, State
from halfcheck_strategies import deepspeed_layout as layout
from halfcheck_strategies import gathering

Places = dict[str, tuple[torch.Tensor, Piece]]  # the tensor in which this rank has a piece of each parameter


def read(engine: Any, parameters: dict[str, torch.Tensor], skipped: bool) -> State:
    inner = layout.inner_optimizer(engine)
    places = {piece.weight: (master, piece) for master, own in layout.masters(engine).items() for piece in own}

    def gather(names: list[str]) -> gathering.Found:
        wanted = {name: places[parameters[name]] for name in names}
        return _gathered(inner, wanted, engine.device) if layout.is_sharded(engine) else _whole(inner, wanted)

    return gathering.state(
        {name: places[weight][1].shape.numel() for name, weight in parameters.items()},
        gather,
        lrs=[group["lr"] for group in inner.param_groups],
        scale=_scale(engine),
        skipped=skipped,
        grad_norm=engine.get_global_grad_norm(),
    )


def _scale(engine: Any) -> float | None:
    if scaler := layout.grad_scaler(engine):
        return scaler.get_scale()
    return layout.loss_scaler(engine).cur_scale if engine.fp16_enabled() else None


def _whole(inner: Any, places: Places) -> gathering.Found:
    found = {}
    for name, (master, piece) in places.items():
        slots = layout.slots(inner, master).items()
        own = {key: piece.of(x).view(piece.shape) if _is_like(x, master) else x for key, x in slots}
        found[name] = (piece.of(master).view(piece.shape), own)
    return found


def _gathered(inner: Any, places: Places, device: torch.device) -> gathering.Found:
    """Each rank writes its pieces into one table of zeros, so that a single all-reduce gathers them all."""
    # ZeRO steps all of its flat partitions together, so they share their keys and their count.
    slots: dict[str, Any] = next((state for state in inner.state.values() if state), {})
    # Muon's momentum has a layout of its own, and the judge does not read it.
    moments = sorted(key for key, value in slots.items() if _is_moment(key, value) and not _is_muon(inner))
    pieces = list(places.values())
    sizes = [piece.shape.numel() for _, piece in pieces]
    table = torch.zeros(1 + len(moments), sum(sizes), dtype=pieces[0][0].dtype, device=device)
    wholes = table.split(sizes, dim=1)
    for (master, piece), whole in zip(pieces, wholes, strict=True):
        for row, flat in zip(whole, (master, *(inner.state[master][key] for key in moments)), strict=True):
            row[piece.start : piece.start + piece.length].copy_(piece.of(flat.detach()))
    dist.all_reduce(table)
    found = {}
    for (name, (_, piece)), whole in zip(places.items(), wholes, strict=True):
        master, *rest = (row.view(piece.shape) for row in whole)
        found[name] = (master, dict(zip(moments, rest, strict=True), step=slots.get("step")))
    return found


def _is_moment(key: str, value: Any) -> bool:
    return key != "step" and torch.is_tensor(value) and value.dim() > 0


def _is_like(value: Any, master: torch.Tensor) -> bool:
    return torch.is_tensor(value) and value.dim() > 0 and value.numel() == master.numel()


def _is_muon(inner: Any) -> bool:
    return any(group.get("use_muon") for group in inner.param_groups)
