"""A user's DeepSpeed config file as the strategy under test. Only `strategy` imports DeepSpeed."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name != "FromFile":
        raise AttributeError(name)
    from halfcheck_strategies.deepspeed_config.strategy import FromFile

    return FromFile
