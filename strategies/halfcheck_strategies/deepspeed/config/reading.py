"""Reads a config file, however it was saved, into a flat mapping such as {"fp16.enabled": True}."""

import json
import re
import shlex
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import hjson

from halfcheck import BadInput, user_files

Flat = dict[str, Any]

# These come with text copied from a web page. A no-break space in a Windows code page decodes to the last.
ODD_SPACE = re.compile("[\u00a0\u200b\u202f\ufeff\x1a\ufffd]")
CURLY_QUOTES = "\u201c\u201d\u201e\u2018\u2019"
ONE_OBJECT = "A DeepSpeed config is one JSON object in braces, and not YAML, HTML or Markdown"
ACCELERATE_KEY = re.compile(r'^(?:distributed_type|deepspeed_config) *:|^\W*compute_environment"? *:', re.MULTILINE)


def read(path: Path) -> Flat:
    tree = user_files.load(path, _parse)
    if not isinstance(tree, dict):
        raise BadInput("a DeepSpeed config is one object in braces, and this is not")
    return flatten(tree)


def warnings(path: Path, flat: Flat) -> list[str]:
    """Read the file as DeepSpeed and Hugging Face's Trainer do, and say so if either would reject it."""
    readers = {"DeepSpeed's own reader": (hjson.load, "save it as UTF-8, with plain spaces")}
    if "auto" in flat.values():
        readers['Hugging Face\'s Trainer, which fills "auto",'] = json.load, "save it as plain JSON in UTF-8"
    for who, (load, fix) in readers.items():
        with path.open(encoding="utf-8") as file, suppress(ValueError, IndexError, TypeError, AttributeError, BadInput):
            if flatten(load(file)).keys() == flat.keys():
                continue
        return [f"warning: {who} would reject or misread this file; {fix}"]
    return []


def flatten(tree: dict[str, Any], prefix: str = "") -> Flat:
    if twice := getattr(tree, "twice", None):
        raise BadInput(f'"{prefix}{twice}" is set twice; keep one')
    flat: Flat = {}
    for key, value in tree.items():
        if key.startswith(tuple(CURLY_QUOTES)):
            raise BadInput(f"the key {prefix}{key} stands in curly quotes; use straight ones")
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


class _Section(dict[str, Any]):
    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.twice = next((key for key, count in Counter(key for key, _ in pairs).items() if count > 1), None)


def _parse(text: str) -> Any:
    text = ODD_SPACE.sub(" ", text).replace("\r\n", "\n").replace("\r", "\n")
    if ACCELERATE_KEY.search(text):
        raise BadInput(_instead_of_accelerate(text))
    decoder = hjson.HjsonDecoder(object_pairs_hook=_Section)
    decoder.parse_tfnns = _bare_value
    decoder.scan_once, decoder.scan_object_once = hjson.decoder.make_scanner(decoder)
    try:
        if not hjson.decoder.getNext(text, 0)[0]:
            raise BadInput("it is empty")
        return decoder.decode(text)
    except hjson.HjsonDecodeError as error:
        line = text.split("\n")[error.lineno - 1][max(0, error.colno - 40) : error.colno + 40].strip()
        where = f"near `{line}`" if text[error.pos :].strip() else "at the end; is a brace missing?"
        advice = "" if text.lstrip().startswith("{") else f". {ONE_OBJECT}"
        raise BadInput(f"line {error.lineno}, column {error.colno}: {error.msg}, {where}{advice}") from None
    except IndexError:
        raise BadInput("it ends inside a comment or a string") from None
    except (OverflowError, ValueError):
        raise BadInput("a number in it is too large") from None


def _bare_value(decoder: Any, text: str, start: int) -> tuple[Any, int]:
    """Hjson takes the rest of a line for a string where it finds no other value, which would hide a typo."""
    value, end = hjson.decoder.scantfnns(decoder, text, start)
    if isinstance(value, str) and not re.fullmatch(r"[\w./~+-]*", value):
        raise hjson.HjsonDecodeError("this is not a number, true, false or a string in quotes", text, start)
    return value, end


def _instead_of_accelerate(text: str) -> str:
    what = "this is a config of Accelerate's, for `accelerate launch`, and not one of DeepSpeed's"
    if named := re.search(r"deepspeed_config_file\W*?:[ '\"]*([^'\"\n#,]+)", text):
        return f"{what}. Pass the file that it names: --deepspeed-config {shlex.quote(named[1].strip())}"
    stage = re.search(r"zero_stage\W+([0-3])", text)
    strategy = f"deepspeed_zero{stage[1]}" if stage else "accelerate"
    return f"{what}. Pass a DeepSpeed JSON file, or else --strategy {strategy}"
