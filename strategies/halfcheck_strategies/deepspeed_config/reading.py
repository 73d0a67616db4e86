"""Reads a config file, however it was saved, into a flat mapping such as {"fp16.enabled": True}."""

import json
import math
import re
from pathlib import Path
from typing import Any

from halfcheck import BadInput

Flat = dict[str, Any]

STRING = r'"(?:[^"\\\n]|\\.)*"'
COMMENT = r"//[^\n]*|#[^\n]*|/\*[\s\S]*?\*/"
ODD_SPACE = "[\u00a0\u200b\u202f\ufeff]"  # comes with text copied from a web page


def read(path: Path) -> Flat:
    try:
        text = _decode(path.read_bytes())
    except OSError as error:
        raise BadInput(f"it cannot be read: {error.strerror}") from None
    try:
        tree = _parse(re.sub(r"\r\n?", "\n", text))
    except RecursionError:
        raise BadInput("it is nested too deeply to be a DeepSpeed config") from None
    if not isinstance(tree, dict):
        raise BadInput("a DeepSpeed config is one object in braces, and this is not")
    return flatten(tree)


def flatten(tree: dict[str, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for key, value in tree.items():
        if "." in key:
            if prefix:
                continue  # a module pattern or a comment: no key that bears on training has a dot
            raise BadInput(f'DeepSpeed ignores the dotted key "{key}"; write it as nested sections')
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {prefix + key: value}
    return flat


def nest(flat: Flat) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, last = key.split(".")
        node = tree
        for name in sections:
            node = node.setdefault(name, {})
        node.setdefault(last, {} if value == {} else value)
    return tree


def section(flat: Flat, name: str) -> Flat:
    """Return the entries below `name`, without that prefix."""
    return {key.removeprefix(f"{name}."): value for key, value in flat.items() if key.startswith(f"{name}.")}


def without(flat: Flat, name: str) -> Flat:
    return {key: value for key, value in flat.items() if not f"{key}.".startswith(f"{name}.")}


def show(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else json.dumps(value)


def _decode(raw: bytes) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:  # a Windows code page, which can only matter in comments and paths
        return raw.decode("cp1252", "replace")


def _parse(text: str) -> Any:
    plain = _blank(_blank(text, f"{COMMENT}|{ODD_SPACE}|\x1a\\s*\\Z"), r",(?=\s*[}\]])")
    if not plain.strip():
        raise BadInput("it is empty")
    try:
        tree = json.loads(plain, parse_float=_number)
    except json.JSONDecodeError as error:
        if (tree := _hjson(text)) is None:
            line = text.split("\n")[error.lineno - 1][max(0, error.colno - 40) : error.colno + 40].strip()
            where = f"near `{line}`" if plain[error.pos :].strip() else "at the end; is a brace missing?"
            raise BadInput(f"line {error.lineno}, column {error.colno}: {error.msg}, {where}") from None
    _refuse_duplicates(plain)
    return tree


def _blank(text: str, pattern: str) -> str:
    """Put spaces in place of `pattern` outside strings, so that lines and columns stay where they are."""
    return re.sub(f"({STRING})|{pattern}", lambda found: found[1] or re.sub(".", " ", found[0]), text)


def _number(text: str) -> float:
    value = float(text)
    return int(value) if math.isfinite(value) and value.is_integer() else value  # as DeepSpeed reads 5e8


def _hjson(text: str) -> Any:
    """Parse DeepSpeed's dialect, with bare words and no commas. Return None where it would swallow a typo."""
    import hjson

    def sound(value: Any) -> bool:
        if isinstance(value, dict):
            return all(sound(key) and sound(each) for key, each in value.items())
        if isinstance(value, list):
            return all(map(sound, value))
        if not isinstance(value, str) or re.fullmatch(r"[\w./~+-]+", value):
            return True
        return json.dumps(value, ensure_ascii=False) in text or f"'{value}'" in text

    try:
        tree = hjson.loads(text, object_pairs_hook=dict)
    except (ValueError, IndexError, OverflowError):
        return None
    return tree if isinstance(tree, dict) and sound(tree) else None


def _refuse_duplicates(text: str) -> None:
    scopes: list[dict[str, int]] = [{}]
    for found in re.finditer(rf"({STRING}|'[^'\n]*'|\w+)(\s*:)?|[{{}}]", text):
        if found[0] == "{":
            scopes.append({})
        elif found[0] == "}":
            scopes = scopes[:-1] or [{}]
        elif found[2]:
            key, line = found[1].strip("\"'"), text.count("\n", 0, found.start()) + 1
            if key in scopes[-1]:
                raise BadInput(f'line {line}: "{key}" is already set on line {scopes[-1][key]}; keep one')
            scopes[-1][key] = line
