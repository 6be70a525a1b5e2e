"""The scripts stand alone, and what they repeat is the same everywhere."""

import ast
import re
import sys
import tomllib

import pytest
import sections
from harness import ALL, ROOT


def test_sections_with_one_title_are_identical():
    assert sections.differing(ROOT / "algos") == {}, "Run `python tools/sections.py algos/<the edited script>.py`."
    assert sorted(path.stem for path in (ROOT / "algos").glob("*.py")) == sorted(ALL)


def test_an_edited_section_is_found_and_spread(tmp_path):
    (tmp_path / "a.py").write_text("a\n# ==== Shared ====\nnew\n# ==== A ====\nown\n")
    (tmp_path / "b.py").write_text("b\n# ==== B ====\nown\n# ==== Shared ====\nold\n")
    assert sections.differing(tmp_path) == {"Shared": [["a.py"], ["b.py"]]}
    sections.spread(tmp_path / "a.py")
    assert (tmp_path / "b.py").read_text() == "b\n# ==== B ====\nown\n# ==== Shared ====\nnew\n"


@pytest.mark.shipped
def test_header_lists_exactly_what_is_imported(script):
    source = script.path.read_text()
    header = re.match(r"# /// script\n(.*?)# ///\n", source, re.DOTALL)[1]
    listed = {
        re.match(r"[\w-]+", each)[0].replace("-", "_").replace("pillow", "PIL")
        for each in tomllib.loads(re.sub(r"(?m)^#", "", header))["dependencies"]
    }
    nodes = list(ast.walk(ast.parse(source)))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    indirect = {"tensorboard", "gymnasium_robotics", "mujoco"}  # loaded by torch, and by an id
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names == listed - indirect
