"""Translates a config into halfcheck's terms, and refuses a value that makes no sense."""

import math
from pathlib import Path
from typing import Any

import torch

from halfcheck import BadInput, Optim, Scaling
from halfcheck_strategies.deepspeed.config import cleaning, limits, reading
from halfcheck_strategies.deepspeed.config.cleaning import ZERO
from halfcheck_strategies.deepspeed.config.reading import section, show

AUTO = "auto"
TOTAL = "train_batch_size"
MICRO = "train_micro_batch_size_per_gpu"
ACCUMULATION = "gradient_accumulation_steps"
DTYPE_NAMES = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16", "float32": "fp32", "float": "fp32"}
ADAM_PARAMS = ("lr", "betas", "eps", "weight_decay", "amsgrad")
SGD_PARAMS = ("lr", "momentum", "dampening", "nesterov", "weight_decay", "maximize")


class Settings:
    """Holds what one config file says about the stage, precision, batch sizes, loss scale and optimizer."""

    def __init__(self, path: Path, default_clipping: float = 1.0) -> None:
        """Read the file. `default_clipping` is DeepSpeed's default limit, which differs between its releases."""
        written = reading.read(path)
        self.flat, self.taken_out, self.notes = cleaning.clean(written)
        self.notes += reading.warnings(path, written)
        limits.require_supported(self.flat)
        self.stage = self.flat.get(f"{ZERO}.stage", 0)
        if self.stage not in (0, 1, 2, 3):
            raise self._wrong(f"{ZERO}.stage", "0, 1, 2 or 3")
        self.offload = self.flat.get(f"{ZERO}.offload_optimizer.device") == "cpu"
        self.autocast = False
        """The weights stay in fp32, and torch_autocast does the casting."""
        self.precisions = self._allowed_by_data_types(self._precisions())
        self.clipping = self._number("gradient_clipping", lowest=0, default=default_clipping)
        """The clipping limit is None for "auto", as are the batch sizes."""
        self.total, self.micro, self.accumulation = self._batch_sizes()
        self.scaling = self._scaling()
        self.optimizer = self._optimizer()
        """The optimizer is given as arguments for `Optim`, without those that are "auto". None if the file has none."""
        self.scheduler = self.flat.get("scheduler.type")
        if section(self.flat, "scheduler") and not isinstance(self.scheduler, str):
            raise self._wrong("scheduler.type", 'a name, such as "WarmupLR"')

    @property
    def needs_cpu_adam(self) -> bool:
        """Tell whether DeepSpeed accepts only its CPUAdam from the training script, as it does under offload."""
        return self.offload and not self.optimizer and self.flat.get("zero_force_ds_cpu_optimizer", True)

    def accumulation_on(self, ranks: int) -> int | None:
        """Return the micro-batches in a step on this many ranks, or None for "auto"."""
        if ACCUMULATION in self.flat:
            return self.accumulation
        return max(1, self.total // (self.micro * ranks)) if self.total and self.micro else 1

    def _wrong(self, key: str, wanted: str) -> BadInput:
        value = show(self.flat[key]) if key in self.flat else "missing"
        return BadInput(f"{key} is {value}; it must be {wanted}")

    def _number(self, key: str, lowest: float, default: Any = None, whole: bool = False) -> Any:
        """Return a key's number, or None if it is "auto" or missing without a default."""
        if section(self.flat, key):
            raise BadInput(f"{key} is a section; it must be a number")
        value = self.flat.get(key, default)
        if value == AUTO or (value is None and default is None):
            return None
        allowed_types = (int,) if whole else (int, float)
        if type(value) not in allowed_types or not lowest <= value < math.inf:
            noun = "whole number" if whole else "number"
            raise self._wrong(key, f"a {noun} from {lowest:g}, without quotes")
        return value

    def _switch(self, key: str) -> Any:
        """Return a key's value, which must be true, false or "auto"."""
        value = self.flat.get(key, False)
        if value not in (True, False, AUTO):
            raise self._wrong(key, 'true, false or "auto"')
        return value if value == AUTO else bool(value)

    def _dtype(self, key: str) -> str:
        name = str(self.flat.get(key)).lower().removeprefix("torch.")
        name = DTYPE_NAMES.get(name, name)
        if name not in DTYPE_NAMES.values():
            raise self._wrong(key, '"fp16", "bf16" or "fp32"')
        return name

    def _precisions(self) -> tuple[str, ...]:
        """Return the precisions that the config asks for or leaves open, and set `autocast`."""
        switches = {name: self._switch(f"{name}.enabled") for name in ("fp16", "bf16")}
        on = tuple(name for name, value in switches.items() if value is True)
        if len(on) > 1:
            raise BadInput('fp16.enabled and bf16.enabled are both true; set one to false, or both to "auto"')
        if self._switch("torch_autocast.enabled") is not True:
            left_open = tuple(name for name, value in switches.items() if value == AUTO)
            return on or left_open or ("fp32",)
        dtype = self._dtype("torch_autocast.dtype")
        if on and not (on == ("bf16",) and dtype == "bf16"):
            raise BadInput(
                f"{on[0]}.enabled and torch_autocast.enabled are both true, and halfcheck can judge that "
                "only where both are bf16; set one to false"
            )
        self.autocast = not on
        return (dtype,)

    def _allowed_by_data_types(self, precisions: tuple[str, ...]) -> tuple[str, ...]:
        """Keep only the precisions that the config's data types allow."""
        for key in ("communication_data_type", "data_types.grad_accum_dtype", "data_types.param_dtype"):
            if self.flat.get(key) is None:
                continue
            dtype = self._dtype(key)
            if key.endswith("param_dtype") or (key.endswith("accum_dtype") and not self.stage):
                fitting = [each for each in precisions if dtype == ("fp32" if self.autocast else each)]
                why = "DeepSpeed needs it to be the type of the weights here"
            else:
                fitting = [each for each in precisions if dtype in (each, "fp32")]
                why = "halfcheck can judge only fp32 or the type that training uses"
            if not fitting:
                raise BadInput(f"{key} is {show(self.flat[key])} in {' or '.join(precisions)} training; {why}")
            if len(fitting) < len(precisions):
                self.notes.append(f"only {fitting[0]} runs, since {key} is {dtype}")
            precisions = tuple(fitting)
        return precisions

    def _batch_sizes(self) -> tuple[int | None, int | None, int | None]:
        total, micro, steps = (self._number(key, lowest=1, whole=True) for key in (TOTAL, MICRO, ACCUMULATION))
        if self.flat.get(TOTAL) is None and self.flat.get(MICRO) is None:
            known = any(key.partition(".")[0] in (*cleaning.SECTIONS, *cleaning.SCALARS) for key in self.flat)
            fix = 'set one, to a number or "auto"' if known else "with none of its usual keys, is this another file?"
            raise BadInput(f"DeepSpeed needs {TOTAL} or {MICRO}; {fix}")
        if total and total % ((micro or 1) * (steps or 1)):
            parts = " x ".join(f"{key} {size}" for key, size in ((MICRO, micro), (ACCUMULATION, steps)) if size)
            raise BadInput(f"{TOTAL} {total} is not {parts} x any number of ranks; correct it or leave it out")
        return total, micro, steps

    def _scaling(self) -> Scaling:
        def get(key: str, lowest: int, default: int) -> Any:
            value = self._number(f"fp16.{key}", lowest, default, whole=key != "loss_scale")
            return default if value is None else value

        if "fp16" not in self.precisions or self.autocast:
            return Scaling()
        if fixed := get("loss_scale", lowest=0, default=0):
            return Scaling(mode="static", initial=float(fixed))
        power = get("initial_scale_power", lowest=0, default=16)
        floor = get("min_loss_scale", lowest=1, default=1)
        if power > 127:
            raise self._wrong("fp16.initial_scale_power", "the exponent, such as 16 for a scale of 65536")
        if floor > 2**power:
            raise self._wrong("fp16.min_loss_scale", f"at most 2^initial_scale_power, which is {2**power}")
        return Scaling(
            initial=2.0**power,
            interval=get("loss_scale_window", lowest=1, default=1000),
            hysteresis=max(1, get("hysteresis", lowest=0, default=2)),
            refill_hysteresis=self._switch("fp16.consecutive_hysteresis") is True,
            floor=float(floor),
        )

    def _optimizer(self) -> dict[str, Any] | None:
        if not section(self.flat, "optimizer"):
            return None
        name = str(self.flat.get("optimizer.type"))
        params = section(self.flat, "optimizer.params")
        if name == "SGD":
            if self.stage and not self.flat.get("zero_allow_untested_optimizer"):
                raise self._wrong("zero_allow_untested_optimizer", "true for ZeRO to accept SGD")
            found: dict[str, Any] = {"kind": "sgd", "kernel": "default", "weight_decay": 0.0}
            known: tuple[str, ...] = SGD_PARAMS
        elif name.lower() in ("adam", "adamw"):
            found, known = self._adam(name.lower(), params)
        else:
            raise self._wrong("optimizer.type", '"Adam", "AdamW" or "SGD": halfcheck can judge no other')
        found["lr"] = 1e-3
        for short, value in params.items():
            key = f"optimizer.params.{short}"
            if short not in known:
                fix = "set gradient_clipping instead" if short == "max_grad_norm" else "remove it"
                raise BadInput(f"{key} is not one of this optimizer's settings ({', '.join(known)}); {fix}")
            if value == AUTO:
                found.pop(short, None)
            elif short == "betas":
                pair = isinstance(value, list) and len(value) == 2
                if not pair or not all(type(beta) in (int, float) and 0 <= beta < 1 for beta in value):
                    raise self._wrong(key, "two numbers from 0 to below 1, such as [0.9, 0.999]")
                found[short] = tuple(map(float, value))
            elif short in ("amsgrad", "nesterov", "maximize"):
                found[short] = self._switch(key)
            else:
                found[short] = float(self._number(key, lowest=0, default=0))
        if found.get("lr") == 0:
            raise self._wrong("optimizer.params.lr", "above 0")
        try:
            Optim(**{"lr": 1.0, **found}).build({"probe": torch.zeros(1)})
        except ValueError as error:
            raise BadInput(f"optimizer.params: {error}") from None
        return found

    def _adam(self, name: str, params: dict[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
        """Return Adam's defaults and the settings that it takes. Remove the keys that choose a kernel from `params`."""
        decoupled = params.pop("adam_w_mode", True) or name == "adamw"  # so DeepSpeed's "Adam" is AdamW
        found = {"kind": "adamw" if decoupled else "adam", "betas": (0.9, 0.999), "eps": 1e-8}
        if params.pop("torch_adam", False):
            kernel = "foreach" if params.pop("foreach", None) else "default"
            if params.pop("fused", None):
                kernel = "fused"
            decay = 0.01 if decoupled else 0.0
            return found | {"kernel": kernel, "weight_decay": decay}, (*ADAM_PARAMS, "maximize")
        params.pop("set_grad_none", None)
        for key in ("bias_correction", "fp32_optimizer_states"):
            if not params.pop(key, True):
                raise self._wrong(f"optimizer.params.{key}", "true for halfcheck to judge the optimizer")
        if params.get("amsgrad"):
            raise self._wrong("optimizer.params.amsgrad", "false, unless torch_adam is true")
        return found | {"kernel": "own", "weight_decay": 0.0}, ADAM_PARAMS
