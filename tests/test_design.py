"""Rules of the code's shape that no linter holds."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = {
    str(path.relative_to(ROOT)): path.read_text() for x in ("arena_ray", "actors") for path in (ROOT / x).rglob("*.py")
}
USE_PRIVATE_APIS = {
    "arena_ray/cluster/ray_internals.py",
    "arena_ray/models/kernels.py",
    "arena_ray/tasks/graders/ifeval.py",
    "arena_ray/training/fusion.py",
}


def reaches_into_a_library(text):
    """Whether it names something private on the way from an import that is not ours."""
    tree, imported = ast.parse(text), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            if not paths[0].startswith(("arena_ray", "actors", "__future__")):
                if any(re.search(r"\._[a-z]", path) for path in paths):
                    return True
                imported |= {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    chains = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return any(re.fullmatch(r"[\w.]+\._[a-z]\w*", x) and x.partition(".")[0] in imported for x in chains)


def test_each_librarys_private_api_is_used_in_one_file_and_nothing_is_mocked():
    assert {path for path, text in SOURCES.items() if reaches_into_a_library(text)} == USE_PRIVATE_APIS
    assert [path for path, text in SOURCES.items() if "unittest" in text] == []
