"""What `halfcheck run` knows about Accelerate."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer

from halfcheck import Framework, Promise, Watch


class AccelerateWatcher(Framework):
    """Accelerate promises to divide each loss by the number of accumulation steps."""

    packages = ("accelerate",)
    plumbing = ("accelerate",)

    def attach(self, watch: Watch, module: Any) -> None:
        def prepare(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
            watch.saw("accelerate", "Accelerate", accelerator.mixed_precision)
            return original(accelerator, *args, **kwargs)

        def backward(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
            with _promising(watch, accelerator):
                return original(accelerator, *args, **kwargs)

        @contextmanager
        def accumulate(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
            with original(accelerator, *args, **kwargs), _promising(watch, accelerator):
                yield

        def step(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if not optimizer.gradient_state.sync_gradients:
                return original(optimizer, *args, **kwargs)
            with watch.stepping(optimizer, lambda: optimizer.step_was_skipped):
                return original(optimizer, *args, **kwargs)

        watch.wrap(module.Accelerator, "prepare", prepare)
        watch.wrap(module.Accelerator, "backward", backward)
        watch.wrap(module.Accelerator, "accumulate", accumulate)
        watch.wrap(AcceleratedOptimizer, "step", step)


def _promising(watch: Watch, accelerator: Any) -> AbstractContextManager[None]:
    if accelerator.distributed_type == "DEEPSPEED":  # it leaves the mean to the engine
        return nullcontext()
    weight = 1 / accelerator.gradient_accumulation_steps
    hint = "Only accelerator.backward(loss) divides"
    return watch.promising(Promise(by="Accelerate", weight=weight, any_caller=True, hint=hint))
