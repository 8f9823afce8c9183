# NVFP4 for the feed-forward layers, which hold most of the weights, and FP8 for attention.
version: 1
method: nvfp4
layout: modelopt
rules:
  - match: self_attn
    method: fp8-channel
