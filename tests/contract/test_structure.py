"""The shape of the source tree: each kind of knowledge has one home. import-linter keeps the order of the packages."""

import ast
import collections
import re

import pytest

from narrowcast.layouts.packings.basic import Packing
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.models.projections import FUSED

from support import ROOT

PACKAGE = ROOT / "src/narrowcast"
TREES = {
    path.relative_to(PACKAGE): ast.parse(path.read_text())
    for path in sorted([*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.pyi")])
}
TELLING_PARTNERS = [name for group in FUSED for name in group if re.search(r"[_\d]", name)]
LAYER_NAME = re.compile(
    r"[a-z]_proj(?![a-z])|lm_head|embed_tokens|token_embd|self_attn|cross_attn|attn_[qkv]|layernorm|inv_freq"
    rf"|\b(mlp|ffn|wte|fc[12]|query_key_value|{'|'.join(TELLING_PARTNERS)})\b"
)
# GGUF is also a kind of file and a package. A list that ends in dots is an example in the help.
LAYOUT_NAME = re.compile(rf"^gguf$|\b({'|'.join(sorted(LAYOUTS.keys() - {'gguf'}))})\b(?!\.\.\.)")
NAMESAKES = {("models/gguf/others.py", "gpt-oss")}  # llama.cpp's name for the architecture, not the layout
NAMESAKES |= {("calibration/chart.py", "http://www.w3.org/2000/svg")}  # not the layer w3


def strings(tree):
    """Those that the program uses; a docstring may give any example."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield node.value


def spellings(pattern):
    return {(path, text) for path, tree in TREES.items() for text in strings(tree) if pattern.search(text)}


@pytest.mark.parametrize(
    ("pattern", "homes"), [(LAYER_NAME, {"models", "runtimes"}), (LAYOUT_NAME, {"layouts", "runtimes"})]
)
def test_names_are_spelled_only_at_home(pattern, homes):
    found = spellings(pattern)
    assert {path.parts[0] for path, _ in found} >= homes
    assert {(str(path), text) for path, text in found if path.parts[0] not in homes} <= NAMESAKES


def test_nor_is_a_layout_reached_by_its_class():
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and re.search(
                r"layouts\.(builtin|read_only|gguf\.layout)", node.module
            ):
                assert path.parts[0] in ("layouts", "runtimes"), path


def test_no_folder_is_a_heap():
    modules = collections.Counter(path.parent for path in TREES if path.stem != "__init__" and path.suffix == ".py")
    assert max(modules.values()) <= 15, modules.most_common(1)


def test_no_two_classes_share_a_name():
    names = collections.Counter(
        node.name for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)
    )
    # That one is public under the same name for each library.
    assert {name for name, count in names.items() if count > 1} == {"NarrowcastConfig"}


def test_unit_tests_mirror_the_package():
    unit = ROOT / "tests/unit"
    for test in unit.rglob("test_*.py"):
        assert test.parent != unit and (PACKAGE / test.parent.relative_to(unit) / "__init__.py").exists(), test


def test_each_layout_says_how_its_skip_list_is_read():
    assert [name for name, layout in LAYOUTS.items() if not hasattr(layout, "skip_list")] == []


def test_each_packing_draws_its_bytes():
    kinds = [Packing]
    for kind in kinds:
        kinds += kind.__subclasses__()
        assert re.search(r"[|\[].*[|\]]", vars(kind)["__doc__"] or ""), kind
    assert len(kinds) > 10
