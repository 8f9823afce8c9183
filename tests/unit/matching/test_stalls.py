"""A pattern that would stall a run is answered or refused, wherever it stands. A harmless one is never refused."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import narrowcast as nc
from narrowcast.matching import matchers, pattern_set
from narrowcast.matching.matchers import Matcher, expression, glob
from narrowcast.matching.pattern_set import PatternError, PatternSet

from support import LAYER, save, save_llama, weight

ENDLESS = r"(.|.)*\d$"
NAME = "model.layers.17.mlp.experts.125.down_proj"
WAY_OUT = "Write it more simply, or list the layers by name."


@pytest.fixture(autouse=True)
def _less_patience(monkeypatch):
    monkeypatch.setattr(matchers, "LONGEST_MATCH", 0.1)


def pattern_set_of(read, *patterns):
    return PatternSet(patterns, lambda pattern: [read(pattern)], "test")


@pytest.fixture
def spend(monkeypatch):
    """Puts the seconds that it is given on a clock that otherwise stands still."""
    spent = [0.0]
    monkeypatch.setattr(pattern_set, "time", SimpleNamespace(thread_time=lambda: spent[0]))

    def add(seconds):
        spent[0] += seconds

    return add


@pytest.mark.parametrize(
    ("read", "pattern", "matches"),
    [
        (expression, "(.*)*x", True),
        (expression, "(.*)*z", False),
        (expression, r"(\w+\.?)+$x", False),
        (expression, r"(\w+\.?)+$", True),
        (expression, ".*" * 12 + r"\d$", False),
        (glob, "*?" * 30 + "[0-9]", False),
        (glob, "*?" * 30 + "j", True),
    ],
)
def test_these_are_answered(read, pattern, matches):
    assert pattern_set_of(read, pattern).matching(NAME) == [0] * matches


@pytest.mark.parametrize(
    ("read", "pattern", "why"),
    [
        (expression, ENDLESS, "takes too long"),
        (expression, "(.|.)" * 38 + r"\d", "takes too long"),
        (expression, "((a{999}){999}){999}", "too large"),
        (expression, "(?:){4000000000}", "too large"),
        (expression, "(" * 40 + "a" + "+)" * 40, "too large"),
        (expression, "(?i)" + "[\x01-\uffff]" * 5000, "too large"),
        (expression, "a|" * 100_000, "too large"),
        (expression, "()" * 10_000 + ENDLESS, "too large"),
        (glob, "[" * 100_000, "too large"),
        (expression, "(" * 5000, "no regular expression"),
        (expression, "(?<=a*)b", "no regular expression"),
    ],
    ids=range(11),
)
def test_these_are_refused_on_any_thread(read, pattern, why):
    with ThreadPoolExecutor(1) as pool, pytest.raises(PatternError, match=why) as caught:
        pool.submit(lambda: pattern_set_of(read, "lm_head", pattern).matching(NAME)).result()
    assert str(caught.value).startswith(f"test: The pattern '{pattern[:100]}") and len(str(caught.value)) < 300


@pytest.mark.parametrize(
    ("count", "each", "why"),
    [(1, 0.3, "'0' takes too long"), (1, 1e-3, "'0' takes too long"), (1000, 1e-4, "slowest of 1,000")],
)
def test_slow_matches_add_up(spend, count, each, why):
    tried = []
    slow = Matcher([""], lambda name: tried.append(name) or spend(each))
    patterns = pattern_set_of(lambda _: slow, *map(str, range(count)))
    for _ in range(2):  # a second caller does not wait again
        with pytest.raises(PatternError, match=why):
            for _ in range(100_000):
                patterns.matching(NAME)
        assert 2 < len(tried) * each < 2.5


def test_slow_compiling_adds_up(spend):
    with pytest.raises(PatternError, match="slowest of 100 that together take too long"):
        pattern_set_of(lambda pattern: spend(0.1) or expression(pattern), *map(str, range(100)))


def test_ordinary_costs_and_a_long_pause_never_add_up(spend):
    ordinary = Matcher([""], lambda name: spend(60 if name == "pause" else 4e-5) or True)
    patterns = pattern_set_of(lambda _: ordinary, "a")
    assert all(patterns.matching(name) == [0] for name in [*[NAME] * 30_000, "pause", *[NAME] * 30_000])


def test_waiting_for_the_processor_does_not_count(monkeypatch):
    monkeypatch.setattr(pattern_set, "_RESERVE", 0.1)
    waiting = Matcher([""], lambda name: time.sleep(0.2) or True)
    assert pattern_set_of(lambda _: waiting, "a").matching(NAME) == [0]


def test_a_timeout_that_other_threads_caused_is_tried_again(monkeypatch):
    def crowded(name, timeout):
        if timeout < 1:
            raise TimeoutError
        return True

    monkeypatch.setattr(matchers._Interruptible, "_match", staticmethod(crowded))
    assert pattern_set_of(expression, r"(\w+\.?)+$").matching(NAME) == [0]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("stalls") / "source")


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({"format": "fp8", "skip": [f"re:{ENDLESS}"]}, "skip: The pattern 're:{}' takes"),
        (
            {"recipe": {"method": "fp8", "ignore": [f"re:{ENDLESS}"]}},
            "recipe: The pattern 're:{}' in its skip list takes",
        ),
        ({"recipe": {"rules": {f"re:{ENDLESS}": "fp8"}}}, "recipe: The pattern 're:{}' in its rules takes"),
    ],
)
def test_in_a_request(source, tmp_path, options, start):
    with pytest.raises(nc.NarrowcastError) as caught:
        nc.quantize_checkpoint(source, tmp_path / "out", **options)
    assert str(caught.value) == f"{start.format(ENDLESS)} too long. {WAY_OUT}"
    assert not (tmp_path / "out").exists()


def with_config(source, out, format, layout, change):
    nc.quantize_checkpoint(source, out, format, layout=layout)
    config = json.loads((out / "config.json").read_text())
    change(config["quantization_config"])
    (out / "config.json").write_text(json.dumps(config))
    return out


def as_target(config):
    config["config_groups"]["group_0"]["targets"].append(f"re:{ENDLESS}")


@pytest.mark.parametrize(
    ("format", "layout", "change"),
    [
        ("fp8", "compressed-tensors", as_target),
        ("fp8", "compressed-tensors", lambda config: config.update(ignore=[f"re:{ENDLESS}"])),
        ("fp8-block", "hf-fp8", lambda config: config.update(modules_to_not_convert=[ENDLESS])),
        ("int4", "gptq", lambda config: config.update(dynamic={f"-:{ENDLESS}": {}})),
        ("int4", "gptq", lambda config: config.update(dynamic={f"+:{ENDLESS}": {"bits": 8}})),
        ("int4", "auto-round", lambda config: config.update(extra_config={ENDLESS: {"bits": 16}})),
        ("int4", "auto-round", lambda config: config.update(extra_config={ENDLESS: {"bits": 8}})),
    ],
)
def test_in_a_stored_config_it_is_one_finding(source, tmp_path, format, layout, change):
    out = with_config(source, tmp_path / "out", format, layout, change)
    (finding,) = nc.check_checkpoint(out)["findings"]
    assert (finding["code"], finding["severity"], finding["tensor"]) == ("bad-config", "error", str(out))
    assert ENDLESS in finding["detail"] and finding["remedy"] == WAY_OUT


def test_in_a_config_that_must_be_read_it_is_an_error(source, tmp_path):
    out = with_config(source, tmp_path / "out", "fp8", "compressed-tensors", as_target)
    with pytest.raises(nc.NarrowcastError) as caught:
        nc.dequantize_checkpoint(out, tmp_path / "dense")
    assert (
        str(caught.value) == f"{out}: The pattern 're:{ENDLESS}' in its quantization config takes too long. {WAY_OUT}"
    )


def test_in_an_adapter(source, tmp_path):
    halves = {"lora_A": weight(4, 128), "lora_B": weight(256, 4)}
    tensors = {f"base_model.model.{LAYER}mlp.up_proj.{half}.weight": values for half, values in halves.items()}
    adapter = save(tmp_path / "adapter", tensors)
    (adapter / "adapter_config.json").write_text(json.dumps({"lora_alpha": 4, "alpha_pattern": {ENDLESS: 2}}))
    with pytest.raises(nc.NarrowcastError) as caught:
        nc.quantize_checkpoint(source, tmp_path / "out", "fp8", lora=adapter)
    path = adapter / "model.safetensors"
    assert str(caught.value) == f"{path}: The pattern '{ENDLESS}' in its alpha_pattern takes too long. {WAY_OUT}"
