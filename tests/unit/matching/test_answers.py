"""Indexed patterns give exactly the answers of trying every pattern on every name with `re` and `fnmatch`."""

import copy
import fnmatch
import json
import pickle
import random
import re
from collections import Counter

import pytest

import narrowcast as nc
from narrowcast.checkpoint.lora_files import read_adapter
from narrowcast.matching import matchers
from narrowcast.matching.matchers import Matcher, expression, glob
from narrowcast.matching.pattern_set import PatternSet
from narrowcast.models.declaring import to_declare_dense
from narrowcast.models.model_map import ModelMap
from narrowcast.recipes.patterns import Patterns

from support import save, weight

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # about sets that look nested

WORDS = ["a", "b", "ab", "1", "11", "12", "K", "is", "a_b"]
ODD_WORDS = ["a{e}", ":]", "[", "-", " ", "\n", "\0"]
FOREIGN_WORDS = ["\u212a", "i\u017f", "\xe9", "\xdf", "\u03a3", "\u03c2", "\u5c42"]
ATOMS = [*WORDS, *[r"\.", r"\.", ".", ".*"] * 3, "$", "^", r"\b", r"\d", r"\w", r"\s", r"\W", r"\Z", r"\1", r"\x61"]
ATOMS += ["[12]", "[^.]", "[a-c]", "[[:alpha:]]", "[:]", "a{e}", "{", "{}", r"\N{DIGIT ONE}", "k", "\u03c3", " "]
GROUPS = ["({})", "(?:{})", "({}|{})", "(?:{}|{}|)", "(?={})", "(?!{})", "(?<={})", "(?<!{})", "(?i:{})", "(?>{})"]
GROUPS += ["(?(1){}|{})", "(?x:{})"]
COUNTS = [*[""] * 12, "?", "*", "+", "*?", "++", "{2}", "{0}", "{,2}", "{1,}"]


def random_names(rng, words, count=150):
    return [
        "".join(rng.choice(words) + rng.choice("...._") for _ in range(rng.randint(1, 4)))[:-1] for _ in range(count)
    ]


def random_text(rng, depth=2):
    text = ""
    for _ in range(rng.randint(1, 3)):
        if depth and rng.random() < 0.3:
            text += rng.choice(GROUPS).format(random_text(rng, depth - 1), random_text(rng, depth - 1))
        else:
            text += rng.choice(ATOMS)
        text += rng.choice(COUNTS)
    return text


def random_expressions(rng, count):
    texts = []
    while len(texts) < count:
        text = rng.choice(["", "", ".*", r"(.*\.)?", "(?i)", "a|"]) + random_text(rng) + rng.choice(["", "$"])
        try:
            re.compile(text)
        except re.error:
            continue
        texts.append(text)
    return texts


def random_globs(rng, count):
    parts = [*WORDS, *".....****??", "[12]", "[!a]", "[a-c]", "[", "]", "\\"]
    return ["".join(rng.choices(parts, k=rng.randint(1, 6))) for _ in range(count)]


def assert_as_the_loop(patterns, read, names, naive):
    matched = Counter()
    # Short lists, since hundreds of patterns with no text of their own would rightly be refused.
    for start in range(0, len(patterns), 100):
        some = patterns[start : start + 100]
        indexed = PatternSet(some, lambda pattern: [read(pattern)], "test")
        for name in names:
            expected = [pattern for pattern in some if naive(pattern, name)]
            assert [some[position] for position in indexed.matching(name)] == expected, name
            matched.update(expected)
    assert len(matched) > len(set(patterns)) / 10


@pytest.mark.parametrize(("seed", "whole"), [(0, False), (1, True)])
def test_expressions(seed, whole):
    rng = random.Random(seed)
    naive = re.fullmatch if whole else re.match
    names = random_names(rng, WORDS * 3 + ODD_WORDS + FOREIGN_WORDS)
    assert_as_the_loop(random_expressions(rng, 400), lambda text: expression(text, whole), names, naive)


def test_expressions_under_the_time_limit(monkeypatch):
    """The same with every expression taken for one that might backtrack without end."""
    compile_ = matchers._compile
    monkeypatch.setattr(matchers, "_compile", lambda text: (*compile_(text)[:2], -1))
    rng = random.Random(2)
    names = random_names(rng, WORDS * 3 + ODD_WORDS + FOREIGN_WORDS)
    assert_as_the_loop(random_expressions(rng, 400), expression, names, re.match)


@pytest.mark.parametrize("letter", ["\u0130", "\u0131", "\xb2", "\u0301", "\x1c"])
def test_letters_that_regex_classes_differently_are_never_misread(letter):
    texts, name = [r"(?i)a\.is", r"a\.\w+$", r"a\.\s", r"a\.\W"], f"a.{letter}s"
    expected = [position for position, text in enumerate(texts) if re.match(text, name)]
    assert PatternSet(texts, lambda text: [expression(text)], "test").matching(name) == expected
    with pytest.raises(nc.NarrowcastError, match="unusual letters"):
        PatternSet([r"(\w+\.?)+$"], lambda text: [expression(text)], "test").matching(name)


def test_escaped_names():
    rng = random.Random(3)
    spelled = random_names(rng, WORDS)
    texts = [f"{start}{re.escape(name)}$" for name in spelled for start in ("", r"(.*\.)?")]
    assert all(map(matchers.escaped_name, texts))
    names = [form.format(name) for name in spelled[:60] for form in ("{}", "x.{}", "x{}", "{}\n", "\n.{}", "{}.x")]
    assert_as_the_loop(texts, expression, names, re.match)


def test_globs():
    rng = random.Random(4)
    names = random_names(rng, WORDS * 3 + ODD_WORDS + FOREIGN_WORDS)
    assert_as_the_loop(random_globs(rng, 1000), glob, names, lambda text, name: fnmatch.fnmatchcase(name, text))


def picks(pattern, name):
    """A recipe's pattern, as the manual defines it."""
    if pattern.startswith("re:"):
        return re.match(pattern[3:], name) or re.match(pattern[3:], f"{name}.weight")
    return fnmatch.fnmatchcase(f".{name.lower()}.", f"*.{pattern.strip('.').lower()}.*")


def test_a_recipes_patterns():
    rng = random.Random(5)
    texts = [f"re:{text}" for text in random_expressions(rng, 60)] + ["re:.*1.weight$"]
    texts += [text for text in random_globs(rng, 100) if text.strip(".")] + random_names(rng, WORDS, 60)
    rng.shuffle(texts)
    patterns, names = Patterns(texts), random_names(rng, WORDS, 200)
    for pair in zip(names[::2], names[1::2], strict=True):
        expected = [position for position, text in enumerate(texts) if any(picks(text, name) for name in pair)]
        assert patterns.matching(pair) == expected


@pytest.mark.parametrize(
    ("read", "form", "most"),
    [
        (expression, r"model\.layers\.{}\.mlp\.experts\.{}\.down_proj$", 1),
        (expression, r"(.*\.)?layers\.{}\.mlp\.experts\.{}\.down_proj$", 1),
        (expression, r".*?(?:.*\.{}\.mlp\.\w+\.{}\.(up|down)_proj)", 1),
        (expression, r"(?i).*LAYERS\.({}|1000)\.mlp\.experts\.{}\.", 1),
        (expression, r"lm_head$|.*layers\.{}\..*experts\.{}\.", 1),
        (expression, "model.layers.{}.mlp.experts.{}.down_proj$", 9),  # 12 also holds 1 and 2
        (glob, "model.layers.{}.mlp.experts.{}.*", 1),
        (glob, "*layers.{}.*.{}.*_pro?", 1),
    ],
)
def test_a_name_meets_few_patterns_of_a_long_list(read, form, most):
    tried = []

    def counting(text):
        outlines, matches = read(text)
        return [Matcher(outlines, lambda name: tried.append(text) or matches(name))]

    places = [(layer, expert) for layer in range(25) for expert in range(25)]
    patterns = PatternSet([form.format(*place) for place in places], counting, "test")
    for position, place in enumerate(places):
        tried.clear()
        assert patterns.matching("model.layers.{}.mlp.experts.{}.down_proj".format(*place)) == [position]
        assert len(tried) <= most


def test_a_dense_layers_pattern_is_left_out_if_it_would_catch_a_quantized_one():
    model = ModelMap({"model_type": "other", "architectures": ["OtherModel"]}, [])
    dense = ["model.layers.0.fc", "model.layers.1.fc", "lm_head"]
    _, patterns = to_declare_dense(model, dense, ["model.decoder.layers.1.fc", "model.sublayers.0.fc"])
    assert patterns == [r"(?!(.*\.)?\d+\.).*", r"(.*\.)?layers\.0\.fc$"]


def test_a_config_with_patterns_can_be_copied_and_pickled():
    config = nc.build_quant_config("fp8", ignore=[r"re:(\w+\.)*o_proj", "q_*"], rules={"down_proj": "int8"})
    assert config.for_layer("layers.0.o_proj") is None
    for twin in (copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert twin.for_layer("layers.0.o_proj") is twin.for_layer("layers.0.q_proj") is None
        assert twin.for_layer("layers.0.down_proj").format_name == "int8"


def test_each_layer_of_an_adapter_takes_the_first_alpha_that_matches(tmp_path):
    halves = {"lora_A": weight(2, 8), "lora_B": weight(8, 2)}
    layers = ["transformer.1.to_q", "transformer.11.to_q", "transformer.1.to_qk", "transformer.1.ff", "unet.1.to_q"]
    config = {"lora_alpha": 2, "alpha_pattern": {"to_q": 10}}
    config["transformer.alpha_pattern"] = {r"1\.to_q": 4, "to_.": 6, "^ff|none": 8}
    tensors = {f"{layer}.{half}.weight": values for layer in layers for half, values in halves.items()}
    adapter = save(tmp_path, tensors, metadata={"lora_adapter_metadata": json.dumps(config)})
    scales = {delta.target: delta.scale for delta in read_adapter(str(adapter), 1.0).deltas}
    assert [scales[f"{layer}.weight"] for layer in layers] == [2, 3, 1, 4, 5]
