"""Python 3.12.0 to 3.12.3 take `?1` for a named parameter, and warn at each use."""

import ast
import re
from pathlib import Path

from aiodefer import durable


def test_no_statement_numbers_its_parameters():
    texts = [
        node.value
        for path in Path(durable.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    assert any("json_each(?)" in text for text in texts)
    assert [text for text in texts if re.search(r"\?\d", text)] == []
