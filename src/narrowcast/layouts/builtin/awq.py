"""AWQ, as AutoAWQ, llm-awq, GPTQModel and AutoRound write it. Of its packings, GEMM is the one that we write."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import msgspec

from narrowcast.containers.entry import Entry
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import canonical
from narrowcast.layouts.config import OutputConfig, StoredConfig, WrittenModel, parse_config, unsupported
from narrowcast.layouts.layout import Contents, Layout
from narrowcast.layouts.packings.awq_variants import GEMV, MARLIN, gemv_rows, marlin_row
from narrowcast.layouts.packings.int32_words import awq_row, integer_config, integer_scheme
from narrowcast.layouts.quirks.early_configs import config_in_either_file
from narrowcast.layouts.quirks.scaled_activations import fold_activation_scales
from narrowcast.layouts.row import DECODED, SERVERS
from narrowcast.layouts.skip_syntax import SkipList, contained_or_glob, segments
from narrowcast.models.roles import HEAD, OUTPUT_HEAD


class _AwqConfig(msgspec.Struct):
    bits: int | None = None
    w_bit: int | None = None
    wbits: int = 4
    group_size: int | None = None
    q_group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str | None = None
    checkpoint_format: str | None = None
    pack_dtype: str = "int32"
    rotation: str | None = None
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None


_GEMM, _LLM_AWQ = "gemm", "llm-awq"
_TAGS = {_GEMM: _GEMM, GEMV: GEMV, "gemv-fast": GEMV, _LLM_AWQ: GEMV, MARLIN: MARLIN}
# Those that leave the packing on disk to the version.
_BACKENDS = (
    *("autoawq", "auto", "auto_trainable", "gemm", "gemm_triton", "marlin", "machete", "exllama_v1", "exllama_v2"),
    *("torch_awq", "torch_fused_awq", "gemv", "gemv_fast", "exllama"),
)


class Awq(Layout):
    name = "awq"
    tables = MappingProxyType({HEAD: ()})
    methods = ("awq", "awq-marlin", "auto-awq")
    rank = 71
    skip_list = SkipList(segments, {"vLLM": contained_or_glob}, blocks_only=True)
    config_file = "quant_config.json"
    rows = (
        awq_row(_GEMM, runtimes=(*SERVERS, "AutoAWQ"), evidence=DECODED.format("auto-round")),
        *gemv_rows(),
        marlin_row(".qweight", ".scales"),
    )

    def config_of(self, files: ModelFiles) -> Mapping[str, Any]:
        return config_in_either_file(self, files)

    def amend(self, files: ModelFiles, contents: Contents, rest: dict[str, Entry]) -> None:
        fold_activation_scales(contents, rest)

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        config = parse_config(given, _AwqConfig, subject)
        bits, backend = config.bits or config.w_bit or config.wbits, (config.backend or "auto").lower()
        version = config.version or config.format or config.checkpoint_format or _GEMM
        packing = canonical(version) if backend in _BACKENDS else backend
        if packing not in _TAGS or bits != 4:
            raise unsupported(subject, f"{bits}-bit AWQ in the {packing} packing")
        if _TAGS[packing] != GEMV and not config.pack_dtype.endswith("int32"):
            raise unsupported(subject, f"AWQ's {packing} packing in words of {config.pack_dtype}")
        if config.rotation:
            raise unsupported(subject, "a rotation that is applied at run time")
        is_symmetric = not config.zero_point or packing == MARLIN
        scheme = integer_scheme(bits, config.group_size or config.q_group_size, is_symmetric, subject)
        return StoredConfig.of(subject, [scheme], ignored=config.modules_to_not_convert or (), tags=(_TAGS[packing],))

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
