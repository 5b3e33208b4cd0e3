"""The source's structure: imports point down, and each piece of state has one owner."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src" / "aiodefer"

# Top down. A module may import from its own folder, and from those after it.
# A module belongs to the longest name here that it begins with.
LAYERS = """
    __main__ dashboard _cli integrations
    durable.__init__ durable.steps durable._current durable._scheduler durable._admin
    durable._lifetime durable._capture durable._bulk
    durable._borrowed durable._worker durable._results
    durable._steps.replay durable._steps.audit durable._calls
    durable._tasks durable._codec durable._checks durable._steps.gather
    durable._store durable._steps durable._store.statements durable._store.sql
    durable._rules.entries durable._steps.rules durable._rules durable._steps.row durable
    __init__ testing _manual_clock _scheduler _map _scope _scheduling _intake _loop _state _options
    _policy timers _runtime _callbacks _clock _lock _log _checks _errors
""".split()  # noqa: SIM905

MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in SOURCE.rglob("*.py")
}


def imports_of(module):
    """Those under `TYPE_CHECKING` and in functions too."""
    package = f"aiodefer.{module}".rpartition(".")[0]
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            for name in node.names:
                targets = f"{base}.{name.name}", f"{base}.{name.name}.__init__"
                for target in (*targets, base, f"{base}.__init__"):
                    if target.startswith("aiodefer.") and target[9:] in MODULES:
                        yield target[9:]
                        break


def layer_of(module):
    return LAYERS.index(max((x for x in LAYERS if f"{module}.".startswith(f"{x}.")), key=len))


def test_there_is_no_import_circle():
    graph = {module: set(imports_of(module)) for module in MODULES}
    assert "_loop.session" in graph["_scheduler"]
    TopologicalSorter(graph).prepare()


def test_imports_point_down():
    upward = [
        (module, imported)
        for module in MODULES
        for imported in imports_of(module)
        if layer_of(imported) < layer_of(module)
    ]
    assert upward == []


def test_readers_of_a_store_use_one_door():
    readers = [each for each in MODULES if layer_of(each) < LAYERS.index("durable.__init__")]
    used = {name for each in readers for name in imports_of(each) if name.startswith("durable.")}
    assert used == {"durable.__init__", "durable._admin"}
    private = r"\._(lifetime|tasks|reporter|stop_timeout)\b|_admin\._"
    texts = {each: ast.unparse(MODULES[each]) for each in readers}
    assert [each for each, text in texts.items() if re.search(rf"(?<!self){private}", text)] == []


def test_only_a_databases_own_folder_tells_it_from_the_other():
    asks = r"is_sqlite|isinstance\([^)]*(Sqlite|Postgres)|== '(SQLite|PostgreSQL)'"
    found = {each for each, tree in MODULES.items() if re.search(asks, ast.unparse(tree))}
    # That module tells callers' drivers apart, and not stores.
    assert {each for each in found if not re.search("sqlite|postgres", each)} == {
        "durable._borrowed.drivers"
    }


@pytest.mark.parametrize("pattern", [r"\b(table|inbox|events)\.lock\b", r"\b(job|work)\._\w+ = "])
def test_only_the_state_package_takes_the_lock_or_changes_a_job(pattern):
    users = {module for module, tree in MODULES.items() if re.search(pattern, ast.unparse(tree))}
    assert {module.partition(".")[0] for module in users} == {"_state"}


def test_each_class_name_is_used_once():
    homes = defaultdict(list)
    for module, tree in MODULES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}
