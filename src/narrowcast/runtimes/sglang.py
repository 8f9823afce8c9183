"""The valid checkpoints that SGLang fails on, from reading its source."""

from narrowcast.runtimes.runtime import ModelRule, Rule, Runtime
from narrowcast.runtimes.servers import SHARED_RULES
from narrowcast.runtimes.transformers import T5

_RULES: list[Rule | ModelRule] = []
SGLANG = Runtime("SGLang", SHARED_RULES + _RULES, serves_diffusion=False, unserved=T5)
