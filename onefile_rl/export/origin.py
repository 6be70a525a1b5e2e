"""Finds the script that a model's weights belong to. Another's agent could take them, and act otherwise."""

import ast
from pathlib import Path

import torch

from onefile_rl.runs import read_json
from onefile_rl.scripts import ALGOS
from onefile_rl.user_input import BadInput


def agent_code(script: Path) -> dict[str, str]:
    """`Agent`, and the functions and classes that it uses, without comments and layout. The script is not run."""
    tree = ast.parse(script.read_bytes())
    named = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    found: dict[str, str] = {}
    waiting = {"Agent"}
    while waiting := (waiting & named.keys()) - found.keys() - {"Args", "require", "to_tensor"}:
        name = waiting.pop()
        for node in ast.walk(named[name]):
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
                del node.body[0]
            elif isinstance(node, ast.Name):
                waiting.add(node.id)
        found[name] = ast.unparse(named[name])
    return found


def shipped_script(model: Path) -> Path:
    """That of the model's algorithm, unless the run's folder shows that a changed copy trained it."""
    try:
        algorithm = str(torch.load(model, map_location="cpu", weights_only=True)["algorithm"])
    except Exception as error:
        raise BadInput(f"{model} is missing, damaged, or not a saved model") from error
    script, kept, result = ALGOS / f"{algorithm}.py", model.with_name("script.py"), model.with_name("result.json")
    if not (algorithm.isidentifier() and script.is_file()):
        raise BadInput(f"{model} is a model of {algorithm!r}: name its script with --script")
    if kept.is_file() and b"def begin_episode(" in kept.read_bytes():
        changed = agent_code(kept) != agent_code(script)
    else:  # An earlier release's code always differs.
        changed = result.is_file() and read_json(result).get("script", algorithm) != algorithm
    if changed:
        raise BadInput(f"{model} is from another agent than {algorithm}'s: add --script with your copy, or with {kept}")
    return script
