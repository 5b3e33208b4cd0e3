"""Lets MkDocs build the site from Markdown that is written for the repository's own pages.

A link may lead out of docs/, as to an example or the changelog. The site has no repository to
point at, so each file or folder that is linked in that way becomes a page under `repository/`.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"

# Code is matched first, so that what looks like a link inside it is left alone.
CODE_OR_LINK = re.compile(r"(?s:(`+).*?\1)|\]\((?![a-z]+:)(?P<path>[^)#\s]+)")
IMAGES = {".png", ".svg"}


def on_files(files, config):
    """Point each page's links into the site, and add a page for each target outside docs/."""
    to_read = [DOCS / file.src_uri for file in files.documentation_pages()]
    to_read.append(ROOT / "CHANGELOG.md")  # The navigation names it.
    seen = set()
    while to_read:
        source = to_read.pop()
        if source in seen:
            continue
        seen.add(source)
        address = address_of(source)
        if source.suffix in IMAGES:
            files.append(File.generated(config, address, abs_src_path=str(source)))
            continue
        text, targets = relink(markdown_of(source), source)
        to_read += [target for target in targets if not target.is_relative_to(DOCS)]
        if source.is_relative_to(DOCS):
            files.get_file_from_path(address).content_string = text
        else:
            unlisted = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, address, content=text, inclusion=unlisted))
    return files


def on_page_markdown(markdown, page, **_):
    """Rank the glossary high in a search. Front matter would show on the repository's pages."""
    if page.file.src_uri == "glossary.md":
        page.meta["search"] = {"boost": 4}
    return markdown


def on_page_content(html, **_):
    """Drop the backslash that GitHub needs before a `|` in a table's code, and MkDocs keeps."""
    return re.sub(r"(?s)<td>.*?</td>", lambda cell: cell[0].replace(r"\|", "|"), html)


def address_of(path):
    """The path in the site of a file or folder of the repository."""
    if path == DOCS:
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    address = f"repository/{path.relative_to(ROOT).as_posix()}"
    return address if path.suffix in {".md", *IMAGES} else f"{address}.md"


def markdown_of(path):
    """A page as it is, a folder as a list of links, and any other file as a block of code."""
    title = f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_dir():
        shown = {".md", ".py", ".toml", ".yml"}
        names = sorted(file.relative_to(path) for file in path.rglob("*") if file.suffix in shown)
        return title + "".join(f"- [`{name}`]({path.name}/{name.as_posix()})\n" for name in names)
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    return f"---\nsearch:\n  exclude: true\n---\n{title}````{path.suffix[1:]}\n{text}````\n"


def relink(text, source):
    """Return the text with its links in the site's terms, and the paths that they lead to."""
    folder = posixpath.dirname(address_of(source)) or "."
    targets = []

    def replace(match):
        if match["path"] is None:
            return match[0]
        target = (source.parent / match["path"]).resolve()
        if not (target.exists() and target.is_relative_to(ROOT)):
            return match[0]  # MkDocs reports it.
        targets.append(target)
        return f"]({posixpath.relpath(address_of(target), folder)}"

    return CODE_OR_LINK.sub(replace, text), targets
