"""Private torch names stand in one module, so that a new release of torch breaks one file."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [path for folder in ("autopar", "passes") for path in (ROOT / folder).rglob("*.py")]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(tree, ours):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
                if "torch" in parts[:2] and any(map(is_private, parts)):
                    yield node.lineno, alias.name
        elif isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ours:
            # An op's name is part of ATen's public schema.
            yield from [] if ast.unparse(node.value).endswith("aten") else [(node.lineno, node.attr)]


def test_private_torch_names_stand_in_one_module():
    trees = {path: ast.parse(path.read_text("utf-8")) for path in SOURCES if path.name != "torch_private.py"}
    ours = {
        "_replace",
        "_make",
        "_fields",
        "_asdict",
        "_getframe",
        "_exit",
        "_get_value",
    }  # those of Python's own library
    ours |= {"_apply_gate", "_apply_post_expert_norm"}  # transformers documents them as part of its experts' interface
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            ours.add(node.attr)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            ours.add(node.target.id)
    found = [
        f"{path.relative_to(ROOT)}:{line} {name}"
        for path, tree in trees.items()
        for line, name in private_names(tree, ours)
    ]
    assert not found, "\n".join(found)
