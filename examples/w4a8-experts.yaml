# INT4 weights, with FP8 inputs for the experts alone. SGLang takes W4A8 in no other layer.
version: 1
method: int4
rules:
  - match: experts
    activations: fp8-channel
