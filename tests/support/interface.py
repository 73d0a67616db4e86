"""Describes halfcheck's public names as plain data. Run under a release, it prints that release's interface.json."""

import dataclasses
import inspect
import json

import halfcheck


def parameters(function):
    """Return each parameter as it would be written, without its annotation."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        if default is not parameter.empty:
            text += "=<function>" if callable(default) else f"={plain(default)}"
        found.append(f"{text} (by name)" if parameter.kind is parameter.KEYWORD_ONLY else text)
    return found


def plain(value):
    """A dataclass may gain fields, so only its class is named."""
    return f"{type(value).__name__}(...)" if dataclasses.is_dataclass(value) else repr(value)


def members(cls):
    """Return the parameters of the constructor and of each public method, and None for each other attribute."""
    found = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith("halfcheck"):
            continue
        for name in (*vars(base).get("__annotations__", ()), *vars(base)):
            if name == "__init__" or not name.startswith("_"):
                value = getattr(cls, name, None)
                is_method = inspect.isfunction(value) or inspect.ismethod(value)
                found[name] = parameters(value) if is_method else None
    return found


def describe():
    classes = {name: getattr(halfcheck, name) for name in halfcheck.__all__}
    return {
        name: {"abstract": sorted(getattr(cls, "__abstractmethods__", ())), "members": members(cls)}
        for name, cls in classes.items()
        if inspect.isclass(cls)
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
