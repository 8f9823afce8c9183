"""GPTQ, as AutoGPTQ, GPTQModel and AutoRound write it."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import msgspec

from narrowcast.layouts.config import OutputConfig, StoredConfig, WrittenModel, parse_config, unsupported
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.packings.int32_words import FIRST_ZERO_POINTS, gptq_rows, integer_config, integer_scheme
from narrowcast.layouts.row import DECODED, SERVERS
from narrowcast.layouts.skip_syntax import SkipList, exact_or_regex
from narrowcast.models.declaring import every_name, is_asked_about
from narrowcast.models.names import IN_BLOCK
from narrowcast.models.projections import members_of, single_expert
from narrowcast.models.roles import HEAD, OUTPUT_HEAD


class _Override(msgspec.Struct):
    bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None


class _GptqConfig(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    sym: bool = True
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    dynamic: dict[str, _Override] | None = None


class Gptq(Layout):
    name = "gptq"
    tables = MappingProxyType({HEAD: ()})
    methods = ("gptq", "gptq-marlin", "auto-gptq")
    rank = 70
    skip_list = SkipList(exact_or_regex, blocks_only=True)
    config_file = "quantize_config.json"
    rows = (
        *gptq_rows("gptq", 1, True, runtimes=(*SERVERS, "GPTQModel"), evidence=DECODED.format("auto-round")),
        *gptq_rows("gptq_v2", 0, True, writes=False),
    )

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        config = parse_config(given, _GptqConfig, subject)
        tag = "marlin" if config.is_marlin_format else (config.checkpoint_format or config.format or "gptq").lower()
        if tag not in ("gptq", "gptq_v2"):
            raise unsupported(subject, f"GPTQ in the {tag} format")
        rules, ignored = [], []
        for key, own in (config.dynamic or {}).items():
            if key.startswith("-:"):
                ignored.append(f"re:{key[2:]}")
                continue
            symmetric = config.sym if own.sym is None else own.sym
            scheme = integer_scheme(own.bits or config.bits, own.group_size or config.group_size, symmetric, subject)
            rules.append((f"re:{key.removeprefix('+:')}", scheme))
        usual = integer_scheme(config.bits, config.group_size, config.sym, subject)
        return StoredConfig.of(
            subject, [usual], rules, ignored, tags=(tag,), assumed=None if given else FIRST_ZERO_POINTS
        )

    def write_config(self, written: WrittenModel) -> OutputConfig:
        ((scheme, _),) = written.groups
        config = {
            "quant_method": self.name,
            **integer_config(scheme.format),
            "sym": not scheme.format.zero_point,
            "desc_act": written.reordered,
            "checkpoint_format": "gptq",
            OUTPUT_HEAD: OUTPUT_HEAD in written.quantized,
        }
        if listed := _quantized_modules(written):
            config["modules_in_block_to_quantize"] = [listed]
        if inside := [layer for layer in written.dense if IN_BLOCK.search(f"{layer}.")]:
            config["dynamic"] = {f"-:{re.escape(layer)}$": {} for layer in inside}
        return OutputConfig(config, {self.config_file: config})


def _quantized_modules(written: WrittenModel) -> list[str]:
    """Without this list vLLM goes by the tensors' names, and misses a layer that it renames or that is stored fused."""
    listed: list[str] = []
    for layer in written.quantized if written.model.kinds else ():
        if not is_asked_about(layer):  # loaders match the ends of names, which keeps thousands of experts' short
            listed.append(IN_BLOCK.split(layer, 1)[-1])
        elif single_expert(layer):
            listed += every_name(written.model, layer)
        else:
            for name in every_name(written.model, layer):  # a fused module is asked about by its members
                listed += [name, *members_of(name), f"{name.rpartition('.')[0]}.{layer.rpartition('.')[2]}".lstrip(".")]
    return list(dict.fromkeys(listed))
