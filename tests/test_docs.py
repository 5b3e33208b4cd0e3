"""Every Python block in the manual runs, and every link leads somewhere.

A block is a whole program, except in the tutorial, whose blocks are parts of examples/saas.
"""

import dataclasses
import importlib
import inspect
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from .test_packaging import PUBLIC_NAMES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"

FENCED = re.compile(r"^( *)```(?P<language>\w*).*\n(?P<code>(?:.*\n)*?)\1```$", re.MULTILINE)
LINK = re.compile(r"\]\((?![a-z]+:)([^)\s]+)\)")

# Prometheus calls the first two. The last is where a Calendar keeps its argument.
NOT_FOR_CALLERS = {"collect", "describe", "function"}

# Loading every installed plugin would cost more than the block itself.
PYTEST = """
    -m pytest -W error --basetemp inner -p anyio.pytest_plugin -p pytest_asyncio.plugin
    -o asyncio_default_fixture_loop_scope=function
"""


def python_blocks(pages):
    for page in pages:
        text = page.read_text(encoding="utf-8")
        for block in FENCED.finditer(text):
            if block["language"] == "python":
                line = text.count("\n", 0, block.start()) + 1
                yield pytest.param(textwrap.dedent(block["code"]), id=f"{page.name}:{line}")


def prose_of(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("code", list(python_blocks(page for page in PAGES if page != TUTORIAL)))
def test_block_runs(code, tmp_path):
    (tmp_path / "block.py").write_text(code, encoding="utf-8")
    has_tests = re.search(r"^(async )?def test_", code, re.MULTILINE)
    runner = PYTEST.split() if has_tests else []
    result = subprocess.run(
        [sys.executable, "-W", "error", *runner, "block.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    # A failed job, or a warning in a finalizer, is printed but leaves the status at 0.
    assert not re.search("Traceback|Exception ignored", result.stderr), result.stderr


@pytest.mark.parametrize("code", list(python_blocks([TUTORIAL])))
def test_a_block_of_the_tutorial_is_in_its_file(code):
    """Its first line names the file, and a line of `# ...` stands for lines that are left out."""
    heading, _, body = code.partition("\n")
    assert heading.startswith("# examples/saas/")
    rest = "\n" + (ROOT / heading.removeprefix("# ")).read_text(encoding="utf-8")
    for part in re.split(r"^ *# \.\.\.$", body, flags=re.MULTILINE):
        lines = part.strip("\n")
        assert f"\n{lines}\n" in rest
        rest = rest[rest.index(f"\n{lines}\n") + len(lines) + 1 :]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = []
    for link in LINK.findall(re.sub("`[^`]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (
            anchor and target.suffix == ".md" and anchor not in anchors_of(target)
        ):
            broken.append(link)
    assert broken == []


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    # The reference chooses its own names for those that cannot be passed by name.
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {each.name for each in parameters if each.kind in by_name} - {"self"}


def words_of(public):
    """What a caller may have to type: parameters, members, and the parameters of methods."""
    if inspect.isfunction(public):
        return parameters_of(public)
    if not inspect.isclass(public) or issubclass(public, (BaseException, str)):
        return set()
    words = parameters_of(public.__init__)
    if dataclasses.is_dataclass(public):
        words |= {field.name for field in dataclasses.fields(public)}
    for name, method in inspect.getmembers(public):
        if not name.startswith("_"):
            words |= {name, *(parameters_of(method) if inspect.isfunction(method) else ())}
    return {word for word in words if not word.startswith("_")}


@pytest.mark.parametrize("module", PUBLIC_NAMES)
def test_the_reference_has_every_public_name_and_parameter(module):
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    package = importlib.import_module(module)
    assert [name for name in package.__all__ if not re.search(rf"`{name}\b", reference)] == []

    code = " ".join(re.findall("```[^`]*```|`[^`]*`", reference))
    words = set().union(*(words_of(getattr(package, name)) for name in package.__all__))
    assert words - set(re.findall(r"\w+", code)) - NOT_FOR_CALLERS == set()


def test_the_files_of_the_design_page_exist():
    text = (ROOT / "docs" / "design.md").read_text(encoding="utf-8")
    in_diagram = [f"{name}.py" for name in re.findall(r" (_\w+/\w+) ", text)]
    in_prose = re.findall(r"`([\w/]+(?:\.py|/))`", text)
    assert in_diagram
    assert in_prose
    source = ROOT / "src" / "aiodefer"
    folders = ROOT, source, source / "durable"
    paths = in_diagram + in_prose
    assert [path for path in paths if not any((each / path).exists() for each in folders)] == []
