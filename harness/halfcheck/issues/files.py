"""Reads a file of known issues, and names the mistakes in it."""

import re
import tomllib
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from halfcheck import user_files
from halfcheck.errors import BadInput
from halfcheck.issues.matching import Issue
from halfcheck.issues.traits import CONTENTS
from halfcheck.judge.verdict import AS_IF, CHECKS
from halfcheck.words import did_you_mean

FORMAT = 1
SHARED = ("description", "workaround", "package")
BUILT_IN = Path(__file__).with_name("known_issues.toml")
# tomllib's time and memory grow with the square of a dotted key's length.
KEY = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
LONG_KEY = re.compile(rf"(?<![\w\\-])(?:{KEY}[ \t]*+\.[ \t]*+){{{user_files.MOST_LEVELS}}}")


def load(path: Path) -> list[Issue]:
    """Return the entries of a file, or raise `BadInput`.

    An entry with the id of an earlier one is another way to meet that issue, and may leave out its texts. An entry
    that has only an id stands for the built-in issue of that id.
    """
    try:
        document = user_files.load(path, _toml)
    except BadInput as error:
        raise BadInput(f"the known issues in {path}: {error}") from None
    except ValueError as error:
        raise BadInput(f"{path} is not valid TOML: {error}") from None
    version = document.pop("format", FORMAT)
    if type(version) is int and version > FORMAT:
        raise BadInput(f"{path} has format {version}, and this halfcheck reads format {FORMAT}; upgrade halfcheck")
    if version != FORMAT:
        raise BadInput(f"{path} has format {version!r}; write format = {FORMAT}, a number without quotes")
    entries = document.pop("issue", [])
    if document or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        found = f"; found {next(iter(document))!r}" if document else ""
        raise BadInput(f"{path}: each entry must begin with [[issue]], in double brackets{found}")
    issues: list[Issue] = []
    texts: dict[str, dict[str, str]] = {}
    for number, entry in enumerate(entries, 1):
        try:
            if entry.keys() == {"id"}:
                issues += _built_in(str(entry["id"]))
                continue
            issue = _parse(texts.get(str(entry.get("id")), {}) | entry)
            texts.setdefault(issue.id, {key: getattr(issue, key) for key in SHARED})
            issues.append(issue)
        except (ValueError, msgspec.ValidationError) as error:
            raise BadInput(f"{path}, issue {entry.get('id', number)}: {error}") from None
    return issues


def _built_in(name: str) -> list[Issue]:
    issues = load(BUILT_IN)
    if found := [issue for issue in issues if issue.id == name]:
        return found
    guess = did_you_mean(name, {issue.id for issue in issues})
    raise ValueError(f"no built-in issue has this id{guess}; one of your own needs description, package and signatures")


def _toml(text: str) -> dict[str, Any]:
    if LONG_KEY.search(text):
        raise BadInput(user_files.TOO_DEEP)
    return tomllib.loads(text)


def _parse(entry: dict[str, Any]) -> Issue:
    kinds = {field.name: field.type for field in fields(Issue)}
    for key in entry.keys() - kinds.keys():
        raise ValueError(f"unknown key {key!r}{did_you_mean(key, kinds)}; the keys are {', '.join(kinds)}")
    if missing := [key for key in ("id", "description", "package", "signatures") if not entry.get(key)]:
        raise ValueError(f"{missing[0]} is missing")
    # A single value stands for a list of one.
    lists = {key: [value] for key, value in entry.items() if kinds[key] is not str and not isinstance(value, list)}
    issue = msgspec.convert(entry | lists, Issue)
    try:
        SpecifierSet(issue.versions)
        re.compile(issue.message)
    except InvalidSpecifier:
        raise ValueError(f'versions is {issue.versions!r}; write a range such as "==1.2.*" or ">=1.2,<2"') from None
    except (re.error, OverflowError) as error:
        raise ValueError(f"message is not a regular expression ({error}); escape its brackets") from None
    except RecursionError:
        raise ValueError("the brackets of message are nested too deeply") from None
    for key, words, allowed in (("contains", issue.contains, CONTENTS), ("as_if", filter(None, [issue.as_if]), AS_IF)):
        if unknown := [word for word in words if word not in allowed]:
            raise ValueError(f"{key} holds {unknown[0]!r}; it takes {', '.join(allowed)}")
    if issue.ratio and (len(issue.ratio) != 2 or issue.ratio[0] > issue.ratio[1]):
        raise ValueError("ratio must be [lowest, highest]")
    for place in issue.confirmed:
        if not re.fullmatch(r"\S+ on (cpu|cuda)", place):
            raise ValueError(f'confirmed holds {place!r}; write it like "1.2.3 on cpu"')
    for signature in issue.signatures:
        check, _, name = signature.partition(":")
        if check not in CHECKS or not name:
            raise ValueError(f"write {signature!r} as check:signature, with a check out of {', '.join(CHECKS)}")
        if check == "run" and not (name == "raised" and issue.message):
            raise ValueError("of failed runs only run:raised can be known, and it needs a message to match")
        if name == "unexplained" and not issue.ratio:
            raise ValueError(f"{signature} would match any wrong gradient; add ratio = [lowest, highest]")
    # Values may be written as the summary prints them.
    return replace(issue, factors=tuple(value for each in issue.factors for value in each.split("+")))
