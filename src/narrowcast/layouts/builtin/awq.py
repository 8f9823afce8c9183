"""AWQ's GEMM packing, as AutoAWQ and AutoRound write it."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import msgspec

from narrowcast.layouts.config import OutputConfig, StoredConfig, WrittenModel, parse_config, unsupported
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.packings.int32_words import awq_row, integer_config, integer_scheme
from narrowcast.layouts.row import DECODED, SERVERS
from narrowcast.layouts.skip_syntax import SkipList, contained_or_glob, segments
from narrowcast.models.roles import HEAD, OUTPUT_HEAD


class _AwqConfig(msgspec.Struct):
    bits: int | None = None
    w_bit: int = 4
    group_size: int | None = None
    q_group_size: int = 128
    zero_point: bool = True
    version: str = "gemm"
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None


# Those that leave the packing on disk as it is.
_BACKENDS = (
    *("autoawq", "auto", "auto_trainable", "gemm", "gemm_triton", "marlin", "machete", "exllama_v1", "exllama_v2"),
    *("torch_awq", "torch_fused_awq"),
)


class Awq(Layout):
    name = "awq"
    tables = MappingProxyType({HEAD: ()})
    methods = ("awq", "awq-marlin", "auto-awq")
    rank = 71
    skip_list = SkipList(segments, {"vLLM": contained_or_glob}, blocks_only=True)
    config_file = "quant_config.json"
    rows = (awq_row("gemm", runtimes=(*SERVERS, "AutoAWQ"), evidence=DECODED.format("auto-round")),)

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        config = parse_config(given, _AwqConfig, subject)
        bits, backend = config.bits or config.w_bit, (config.backend or "auto").lower()
        if config.version.lower() != "gemm" or backend not in _BACKENDS or bits != 4:
            raise unsupported(subject, f"{bits}-bit AWQ in the {config.backend or config.version} packing")
        scheme = integer_scheme(bits, config.group_size or config.q_group_size, not config.zero_point, subject)
        return StoredConfig.of(subject, [scheme], ignored=config.modules_to_not_convert or ())

    def write_config(self, written: WrittenModel) -> OutputConfig:
        ((scheme, _),) = written.groups
        config = {
            "quant_method": self.name,
            **integer_config(scheme.format),
            "zero_point": True,  # its kernels always subtract one, so a symmetric weight stores 8
            "version": "gemm",
            "modules_to_not_convert": list(written.dense),
        }
        return OutputConfig(config | ({OUTPUT_HEAD: True} if OUTPUT_HEAD in written.quantized else {}))
