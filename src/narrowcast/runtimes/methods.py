"""vLLM's names of quantization methods that are none of ours."""

VLLM_ALIASES = {
    "fp8-per-tensor": "fp8-tensor",
    "fp8-per-block": "fp8-block",
    "fp8-per-channel": "fp8-channel",
    "gpt-oss-mxfp4": "mxfp4",
}
ONLY_IN_VLLM = (
    *("bitsandbytes", "torchao", "quark", "fbgemm-fp8", "ptpc-fp8", "w4afp8", "modelopt-int8", "experts-int8", "hqq"),
    *("moe-wna16", "humming", "deepspeedfp", "tpu-int8", "bitblas", "gptq-bitblas", "gptq-marlin-24", "marlin", "ipex"),
    *("rtn", "petit-nvfp4", "fp-quant", "cpu-awq", "online", "lut-b-moe", "mxfp4-hadamard32", "nvfp4-per-token"),
    *("nvfp4-weight-only", "int8-per-channel-weight-only", "deepseek-v4-fp8", "inkling2"),
)
