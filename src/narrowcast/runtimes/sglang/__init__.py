"""The valid checkpoints that SGLang fails on, on an NVIDIA GPU. Comments name modules of its package `sglang.srt`.

SGLang builds each module under a name of its own, and asks the config about that name. It drops most tensors for which
it then has no parameter, so a wrong answer gives wrong weights more often than an error.
"""
