"""What `check` can find: each stable code, with its usual severity and its remedy."""

from typing import NamedTuple

from narrowcast.errors import Fault

ERROR, WARNING = "error", "warning"
UNCLAIMED = "unclaimed-tensor"
ZERO_FILLED = "zero-filled"

CUT_SHORT = "Unless that is meant, a download or a copy was cut short: get the model again."
_AGAIN = "Download the model again, or quantize it again from its source."
_TOGETHER = "Quantize the model again from its source, treating these layers as one."
_ELSEWHERE = "Convert or quantize it to a layout and format that the runtime loads; 'narrowcast formats' lists them."
_KEEP_DENSE = "Quantize the model again in another format or with --skip for such layers, or use another runtime."

# Faults that the readers find keep their own codes and remedies.
CODES = {
    "scale-not-finite": (ERROR, _AGAIN),
    "scale-impossible": (ERROR, _AGAIN),
    "scale-underflow": (WARNING, "Those blocks decode to zero. If that matters, use a wider scale type."),
    "scale-implausible": (WARNING, "Run 'narrowcast diff' against the source; a scale may be inverted or lost."),
    ZERO_FILLED: (WARNING, CUT_SHORT),
    "bad-code": (ERROR, _AGAIN),
    "value-not-finite": (ERROR, _AGAIN),
    "not-power-of-two": (ERROR, "Remove scale_fmt from the config, or quantize again with --scale-type ue8m0."),
    "missing-activation-scale": (ERROR, "Declare the model as weight-only, or quantize it again with --calibrate."),
    "missing-kv-scale": (WARNING, "Runtimes then scale by 1. Unless that is meant, remove kv_cache_scheme."),
    "orphan-scale": (ERROR, _AGAIN),
    "missing-weight": (ERROR, "Loaders fail, or fill it with noise. Get the model again, or correct its config."),
    "extra-layers": (ERROR, "Loaders fail, or leave those out. Put the model's own config.json beside it."),
    "wrong-size": (ERROR, "Put the model's own config.json beside it."),
    "missing-config": (ERROR, "Loaders would take the codes for weights. Restore the quantized model's config.json."),
    "missing-tokenizer": (
        ERROR,
        "Make the file again from a folder with the model's tokenizer.json or tokenizer.model.",
    ),
    "bad-side-file": (ERROR, "Download or copy it again."),
    "lfs-pointer": (ERROR, "Run 'git lfs pull' in its folder, or download it again."),
    "unread": (WARNING, "Download the model and check the folder, to have the rest read too."),
    "undeclared-dense": (ERROR, "Add the layer's full name to the config's skip list."),
    "undeclared-quantized": (ERROR, "Add that name to the config's targets; 'narrowcast convert' writes them all."),
    "declared-but-absent": (WARNING, "Check that no shard is missing, or remove the entry from the config."),
    "skip-matches-nothing": (WARNING, "Correct the entry's spelling or prefix, or remove it."),
    "skip-matches-quantized": (ERROR, "Replace the entry with the full names of the layers that are dense."),
    "skip-matches-by-substring": (WARNING, "Check how your runtime matches the list, or use another layout."),
    "fused-formats": (ERROR, _TOGETHER),
    "fused-scales": (ERROR, _TOGETHER),
    "mixed-experts": (WARNING, _TOGETHER),
    "runtime-unsupported": (ERROR, _ELSEWHERE),
    "runtime-unknown": (WARNING, _ELSEWHERE),
    "runtime-unverified": (WARNING, "Try it there, and compare its answers with those of the source."),
    "runtime-failed": (ERROR, "Choose another format or layout; 'narrowcast models TYPE' lists those that load."),
    "runtime-hardware": (ERROR, "Choose another format, or another GPU."),
    "runtime-caveat": (ERROR, _ELSEWHERE),
    "runtime-config": (ERROR, "Repair the config; 'narrowcast convert' writes a complete one."),
    "runtime-setting": (WARNING, "Use another runtime, or compare its answers there with those of the source."),
    "tp-indivisible": (ERROR, "Use fewer ranks, expert parallelism, or a format with smaller blocks."),
    "tp-unknown": (WARNING, "Compare each rank's share with the blocks that 'narrowcast inspect' shows."),
    "load-missing": (ERROR, "Add the tensor. If the layer is stored in another form, correct the config's skip list."),
    "load-unused": (
        ERROR,
        "Unless the model does without it, correct its name or the config, or keep its layer dense.",
    ),
    "load-dropped": (ERROR, _KEEP_DENSE),
    "load-overwritten": (ERROR, _KEEP_DENSE),
    "load-misread": (ERROR, _KEEP_DENSE),
    "load-wrong-shape": (ERROR, "Put the model's own config.json beside it, and check that no expert is absent."),
    "load-fails": (ERROR, "Repair what the error names. If that is a quantized layer, quantize again and --skip it."),
    "load-no-loader": (ERROR, _ELSEWHERE),
    "load-not-judged": (WARNING, "That is no fault of the checkpoint; try it in the library that will load it."),
}


def no_tensors(label: str) -> Fault:
    return Fault("no-weights", label, "It holds no tensors.", "Give the folder or file that holds the model's weights.")


class Finding(NamedTuple):
    code: str
    severity: str
    tensor: str  # or the file or skip entry, where no tensor is at fault
    cause: str
    remedy: str

    @staticmethod
    def of(code: str, tensor: str, cause: str, severity: str | None = None) -> "Finding":
        usual, remedy = CODES[code]
        return Finding(code, severity or usual, tensor, cause, remedy)

    def to_dict(self) -> dict[str, str]:
        """In documents, as in those of `diff`, "detail" is the sentence."""
        return {"detail" if key == "cause" else key: value for key, value in self._asdict().items()}

    @staticmethod
    def of_fault(fault: Fault) -> "Finding":
        # We can read past these, but a loader fails or computes something else.
        severity = ERROR if fault.fatal or fault.code in ("stale-index", "missing-component", ZERO_FILLED) else WARNING
        return Finding(fault.code, severity, fault.subject, fault.cause, fault.remedy)
