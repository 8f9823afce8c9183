"""Change one setting of a tiny model at a time, and see whether mlx-lm follows transformers.

Both keep the same dense weights in memory. A setting that changes which tensors there are is passed over, since
mlx-lm refuses tensors that it does not expect.
"""

import copy
import dataclasses
import json
import pkgutil
import re
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import torch
import transformers
from mlx.utils import tree_flatten
from mlx_lm import utils
from transformers.initialization import no_init_weights

import narrowcast as nc
from narrowcast.checkpoint.source import open_source
from narrowcast.models.mlx.architectures import ARCHITECTURES
from narrowcast.models.mlx.readings import SLIDING, SWITCH, WINDOW, MlxClasses, MlxReading, flat_settings, inner_kind
from narrowcast.models.mlx.settings import TIE, language_config, settings_for
from narrowcast.models.model_map import ModelMap

from judges import mlx_judge, recording, trials
from judges.mlx_judge import TOKENS, TOLERANCE, distance

KINDS = [kind for row in ARCHITECTURES for kind in row.kinds]
VARIANTS = {"llama4": "llama4+deep", "gemma4": "gemma4+moe"}
CAUSAL = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
ABSENT, FULL = object(), "full_attention"
ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "relu", "relu2")
_OF_TRAINING = re.compile(r"dropout|pdrop|initializer|loss|jitter|^output_|use_cache|^time_step_(min|max|floor)")
_TRIED_APART = (TIE, SWITCH, "rope_theta", "partial_rotary_factor")
_MULTIPLIER = re.compile(r"multiplier|scal(e|ar|ing_factor)$|softcap|clip|limit$")
_TRAINED = {"original_max_position_embeddings": 64}
ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 4.0, **_TRAINED},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_TRAINED},
    "longrope": {"factor": 4.0, **_TRAINED},
    "dynamic with alpha": {"factor": 1.0, "alpha": 1000.0},
    "longrope with equal factors": {"factor": 4.0, **_TRAINED},
}
YARN_OPTIONS = {"attention_factor": 2.0, "truncate": False, "beta_fast": 2.0, "mscale_all_dim": 3.0}


class Pair:
    """One model in both libraries."""

    def __init__(self, source, folder):
        nc.quantize_checkpoint(source, folder / "mlx", "affine8", layout="mlx", threads=1)
        nc.dequantize_checkpoint(folder / "mlx", folder / "dense", dtype="float32", threads=1)
        self.config, self.names = mlx_judge.config_of(source), list(open_source(source).components[0].weights)
        self.kind = getattr(transformers, self.config["architectures"][0])
        ours = self.kind.from_pretrained(folder / "dense", dtype=torch.float32)
        self.folder, self.state, self.expected = folder, ours.state_dict(), {}
        turned = [buffer for name, buffer in ours.named_buffers() if re.search(r"(?<!vision_tower)\.\w*inv_freq", name)]
        self.frequencies = len(turned[-1]) if turned else 0
        theirs = utils.load_model(folder / "mlx")[0]
        theirs.set_dtype(mx.float32)
        self.weights = tree_flatten(utils.dequantize_model(theirs).parameters())
        inner = getattr(theirs, "language_model", theirs)
        arguments = getattr(inner, "args", None) or inner.config
        self.defaults = {field.name: field.default for field in dataclasses.fields(arguments)}

    def changed(self, changes):
        config = self.config
        for key, value in changes.items():
            config = having(config, key, value)
        return config

    def ours(self, changes):
        """None, where transformers does not take these settings with these tensors."""
        if repr(changes) not in self.expected:
            self.expected[repr(changes)] = self._ours(self.changed(changes))
        return self.expected[repr(changes)]

    def _ours(self, config):
        try:
            with no_init_weights(), torch.no_grad():
                (self.folder / "config.json").write_text(json.dumps(config))
                parsed = transformers.AutoConfig.from_pretrained(self.folder)  # which may choose another class
                kind = self.kind if type(parsed) is self.kind.config_class else CAUSAL[type(parsed)]
                model = kind._from_config(parsed, dtype=torch.float32, attn_implementation="eager")
                model.load_state_dict(self.state, assign=True)
                logits = model.eval()(input_ids=torch.from_numpy(TOKENS), use_cache=False).logits.numpy()
        except Exception:
            return None
        return logits if np.isfinite(logits).all() else None

    def written(self, changes):
        config = self.changed(changes)
        return config | settings_for(ModelMap(config, self.names))

    def is_right(self, changes, config=None):
        config = utils._decode_tagged_floats(config or self.written(changes))
        try:
            model_class, arguments = utils._get_classes(config)
            model = model_class(arguments.from_dict(config))
            model.load_weights(list(getattr(model, "sanitize", dict)(dict(self.weights)).items()))
            return distance(np.array(model.eval()(mx.array(TOKENS))), self.ours(changes)) <= TOLERANCE
        except Exception:
            return False

    def differs(self, changes, base):
        return self.ours(changes) is not None and distance(self.ours(changes), self.ours(base)) > TOLERANCE

    def is_wrong(self, changes, base=None):
        return self.differs(changes, base or {}) and not self.is_right(changes)


def other_values(key, value):
    if key in _TRIED_APART or _OF_TRAINING.search(key):
        return []
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, str):
        return [name for name in ACTIVATIONS if name != value] if re.search("_act(ivation)?$", key) else []
    if key.endswith(("eps", "epsilon")):
        return [0.01]
    if re.search("softcap|clip|limit$", key) and not isinstance(value, list):
        return [0.05]  # the values of a random model are small
    if isinstance(value, float) or (_MULTIPLIER.search(key) and isinstance(value, int | None)):
        return [value * 4 if value else 0.5]
    return [8] if key == "attention_chunk_size" else []


def rope_trials(pair):
    """Each setting as `flat_settings` names it, its value, the changes, and those that they build on."""
    rope = language_config(pair.config).get("rope_parameters") or {}
    for layers in [name for name in (FULL, SLIDING) if name in rope] or [None] * bool(rope):
        own, prefix = rope[layers] if layers else rope, f"{SLIDING}." if layers == SLIDING else ""

        def rotating(parameters, layers=layers):
            return {"rope_parameters": rope | {layers: parameters} if layers else parameters}

        yield f"{prefix}rope_theta", 100.0, rotating(own | {"rope_theta": 100.0}), {}
        part = own.get("partial_rotary_factor", 1.0) / 2
        outside = {"partial_rotary_factor": part} if "partial_rotary_factor" in language_config(pair.config) else {}
        yield f"{prefix}partial_rotary_factor", part, rotating(own | {"partial_rotary_factor": part}) | outside, {}
        plain = {key: value for key, value in own.items() if re.match("rope_theta|partial|mrope|llama_4", key)}
        for name, parameters in ROPES.items():
            parameters = plain | {"rope_type": name.split()[0]} | parameters
            if name.startswith("longrope"):
                short = 2.0 if name == "longrope" else 8.0
                parameters |= {"short_factor": [short] * pair.frequencies, "long_factor": [8.0] * pair.frequencies}
            if "llama_4_scaling_beta" in own:
                parameters = _TRAINED | parameters
            # Dynamic scaling starts at the model's length, and the others take their factor from it.
            length = {"max_position_embeddings": 8 if name == "dynamic" else 256}
            yield f"{prefix}rope_type", name, rotating(parameters) | length, {}
            for key, value in YARN_OPTIONS.items() if name == "yarn" else ():
                more = {key: value} | ({"mscale": 1.0} if key == "mscale_all_dim" else {})
                yield prefix + key, value, rotating(parameters | more) | length, rotating(parameters) | length


def record_values(pair, row):
    """Gives the changes that are followed."""
    language, tried = language_config(pair.config), {}
    cases = [(key, other, {key: other}, {}) for key, value in language.items() for other in other_values(key, value)]
    for key, value, changes, base in [*cases, *rope_trials(pair)]:
        if (not base or pair.is_right(base)) and pair.ours(changes) is not None:
            tried.setdefault(key, []).append((value, changes, pair.is_wrong(changes, base)))
    usual = {"partial_rotary_factor": 1.0, "truncate": True, "beta_fast": 32}
    for key, results in tried.items():
        if any(is_wrong for *_, is_wrong in results):
            own = flat_settings(language).get(key)
            default = usual.get(key.rpartition(".")[2]) if own is None or isinstance(own, bool) else None
            right = [own, default, *(value for value, _, is_wrong in results if not is_wrong)]
            row.only[key] = [value for value in dict.fromkeys(right) if value is not None]
    rotary = [result for key in tried if re.search("rope_t|rotary", key) for result in tried[key]]
    alike = ROPES.keys() - {"linear", "dynamic with alpha"}  # they need the same keys as those
    return [changes for value, changes, is_wrong in rotary if not is_wrong and value not in alike]


def record_window(pair, row):
    language = language_config(pair.config)
    if WINDOW not in language:
        return
    depth, kinds = language.get("num_hidden_layers"), language.get("layer_types")
    on = {WINDOW: 4, SWITCH: True} | ({"max_window_layers": 1} if "max_window_layers" in language else {})
    if kinds and SLIDING not in kinds:
        on["layer_types"] = [SLIDING, *kinds[1:]]
    row.ignores_window = pair.is_wrong(on)
    if not row.ignores_window:
        return
    head_dim = language.get("head_dim") or language["hidden_size"] // language["num_attention_heads"]
    cases = {
        "switched off": {SWITCH: False, "layer_types": ABSENT},
        "no switch": {SWITCH: ABSENT, "layer_types": ABSENT},
        "no sliding layer": {"layer_types": [FULL] * depth, "head_dim": head_dim},
        "both kinds listed": {"layer_types": [SLIDING, *[FULL] * (depth - 1)], "head_dim": head_dim},
        "starts too late": {"layer_types": ABSENT, "max_window_layers": depth},
    }
    for name, changes in cases.items():
        if pair.ours(on | changes) is not None and pair.is_right(on | changes):
            row.harmless_windows.append(name)


def record_needs(pair, row, followed):
    """Take away each key that we add, and put back what the source had."""
    for changes in [{}, *followed]:
        own, written = language_config(pair.changed(changes)), pair.written(changes)
        for key, value in language_config(written).items():
            if key in (TIE, *row.assumed, *row.required, *row.derived) or own.get(key, ABSENT) == value:
                continue
            if not pair.is_right(changes, having(written, key, ABSENT)):
                default = pair.defaults.get(key)
                row.required.append(key) if default is dataclasses.MISSING else row.assumed.update({key: default})
            elif key in own and not pair.is_right(changes, having(written, key, own[key])):
                row.derived.append(key)


def record_tie(pair, row):
    """There are tensors for only one of its values."""
    written = pair.written({})
    is_tied = written[TIE]
    if pair.is_right({}, having(written, TIE, not is_tied)):
        return
    if pair.is_right({}, having(written, TIE, ABSENT)):
        row.assumed[TIE] = is_tied
    elif pair.defaults.get(TIE) is dataclasses.MISSING:
        row.required.append(TIE)
    else:
        row.assumed[TIE] = not is_tied


def having(config, key, value):
    config = copy.deepcopy(config)
    for place in (language_config(config), *[config] * (key in config)):
        place.pop(key, None) if value is ABSENT else place.update({key: value})
    return config


def model_types():
    modules = {module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)}
    return MlxClasses(mlx_judge.NAME, mlx_judge.VERSION, sorted(modules | utils.MODEL_REMAPPING.keys()))


def reading(models, kind):
    """Or why there is none."""
    row = MlxReading(kind, mlx_judge.VERSION)
    try:
        with tempfile.TemporaryDirectory() as folder:
            pair = Pair(recording.source_of(VARIANTS.get(kind, kind), mlx_judge, models), Path(folder))
            if pair.ours({}) is None or not pair.is_right({}):
                return "they differ on the unchanged model"
            record_needs(pair, row, record_values(pair, row))
            record_tie(pair, row)
            record_window(pair, row)
            row.inner = inner_kind(pair.config)
    except Exception as error:
        return trials.described(error)
    return row
