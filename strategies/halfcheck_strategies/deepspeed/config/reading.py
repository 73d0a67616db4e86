"""Reads a config file, however it was saved, into a flat mapping such as {"fp16.enabled": True}."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hjson

from halfcheck import BadInput, user_files

Flat = dict[str, Any]

# Such characters come with text copied from a web page. A no-break space in a Windows code page decodes to the last.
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
        if not _finds_the_same_keys(load, path, flat):
            return [f"warning: {who} would reject or misread this file; {fix}"]
    return []


def _finds_the_same_keys(load: Callable[[Any], Any], path: Path, flat: Flat) -> bool:
    with path.open(encoding="utf-8") as file:
        try:
            return flatten(load(file)).keys() == flat.keys()
        except (ValueError, IndexError, TypeError, AttributeError, BadInput):
            return False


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
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def nest(flat: Flat) -> dict[str, Any]:
    """Undo `flatten`."""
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
    """Return the config without the key or section `name`."""
    return {key: value for key, value in flat.items() if not f"{key}.".startswith(f"{name}.")}


def show(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else json.dumps(value)


class _Section(dict[str, Any]):
    """A JSON object that remembers the first key that it had twice."""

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
    """Parse a value without quotes. Hjson itself would take the rest of the line for a string, and hide a typo."""
    value, end = hjson.decoder.scantfnns(decoder, text, start)
    if isinstance(value, str) and not re.fullmatch(r"[\w./~+-]*", value):
        raise hjson.HjsonDecodeError("this is not a number, true, false or a string in quotes", text, start)
    return value, end


def _instead_of_accelerate(text: str) -> str:
    """Say what to pass in place of Accelerate's config."""
    what = "this is a config of Accelerate's, for `accelerate launch`, and not one of DeepSpeed's"
    if named := re.search(r"deepspeed_config_file\W*?:[ '\"]*([^'\"\n#,]+)", text):
        return f"{what}. Pass the file that it names: --deepspeed-config {shlex.quote(named[1].strip())}"
    stage = re.search(r"zero_stage\W+([0-3])", text)
    strategy = f"deepspeed_zero{stage[1]}" if stage else "accelerate"
    return f"{what}. Pass a DeepSpeed JSON file, or else --strategy {strategy}"
