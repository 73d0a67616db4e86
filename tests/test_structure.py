"""Rules for the shape of the source that no linter checks."""

import ast
import pkgutil
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

import grimp

from tests.support.paths import ROOT


def repeated_class_names(folder):
    """Return the places of each class name that is defined more than once. A leading underscore is no difference."""
    places = defaultdict(list)
    for path in sorted(folder.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(f"{path.relative_to(folder)}:{node.lineno}")
    return {name: found for name, found in places.items() if len(found) > 1}


def import_cycle(*packages):
    """Return the modules of one import cycle, or none. Imports under TYPE_CHECKING and inside functions count."""
    graph = grimp.build_graph(*packages, exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def test_no_class_name_is_defined_twice():
    assert repeated_class_names(ROOT / "harness" / "halfcheck") == {}


def test_there_is_no_import_cycle():
    cycle = import_cycle("halfcheck", "halfcheck_strategies")
    assert not cycle, " imports ".join(cycle)


def test_both_rules_see_what_is_hidden(tmp_path, monkeypatch):
    package = tmp_path / "tangled"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "a.py").write_text(
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import tangled.b\nclass A: ..."
    )
    (package / "b.py").write_text("def late():\n    import tangled.a\n    class _A: ...")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(import_cycle("tangled")) == {"tangled.a", "tangled.b"}
    assert repeated_class_names(package) == {"A": ["a.py:4", "b.py:3"]}


def test_the_evidence_imports_only_names_that_exist():
    """Proofs and benchmarks do not run on every commit, so a rename would break them unseen."""
    nodes = (node for path in (ROOT / "evidence").rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
    ours = [node for node in imports if (node.module or "").partition(".")[0] == "halfcheck"]
    found = [pkgutil.resolve_name(f"{node.module}.{alias.name}") for node in ours for alias in node.names]
    assert found
