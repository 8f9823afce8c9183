"""One layer of each kind of adapter, with the weight that it should give, worked out whole and in float64."""

import math

import numpy as np

RANK, ALPHA = 4, 3.0


def _draws(seed):
    generator = np.random.default_rng(seed)
    return lambda *shape: generator.normal(0, 0.3, shape).astype(np.float32)


def _added(tensors, change):
    return tensors | {"alpha": np.float32(ALPHA)}, lambda weight, strength: weight + strength * change(weight)


def _scaled(tensors, change, scale=ALPHA / RANK):
    return _added(tensors, lambda weight: scale * np.float64(change).reshape(weight.shape))


def _tucker(core, up, down):
    return np.einsum("ab...,ao,bi->oi...", core, up, down, optimize=True)


def lora(shape, draw):
    ones = (1,) * (len(shape) - 2)
    up, down = draw(shape[0], RANK, *ones), draw(RANK, *shape[1:])
    return _scaled({"lora_up.weight": up, "lora_down.weight": down}, up.reshape(-1, RANK) @ down.reshape(RANK, -1))


def lora_with_a_core(shape, draw):
    up, down, core = draw(shape[0], RANK, 1, 1), draw(RANK, shape[1], 1, 1), draw(RANK, RANK, *shape[2:])
    tensors = {"lora_up.weight": up, "lora_down.weight": down, "lora_mid.weight": core}
    return _scaled(tensors, _tucker(core, up[:, :, 0, 0].T, down[:, :, 0, 0]))


def loha(shape, draw):
    tensors, change = {}, 1
    for number in "12":
        up, down = draw(shape[0], RANK), draw(RANK, math.prod(shape[1:]))
        tensors |= {f"hada_w{number}_a": up, f"hada_w{number}_b": down}
        change = change * (up @ down)
    return _scaled(tensors, change)


def loha_with_cores(shape, draw):
    tensors, change = {}, 1
    for number in "12":
        core, up, down = draw(RANK, RANK, *shape[2:]), draw(RANK, shape[0]), draw(RANK, shape[1])
        tensors |= {f"hada_t{number}": core, f"hada_w{number}_a": up, f"hada_w{number}_b": down}
        change = change * _tucker(core, up, down)
    return _scaled(tensors, change)


def _kron(outer, inner):
    return np.kron(outer.reshape(*outer.shape, *[1] * (inner.ndim - 2)), inner)


def lokr(shape, draw):
    """With both factors whole, alpha has no effect."""
    outer, inner = draw(2, 4), draw(shape[0] // 2, shape[1] // 4, *shape[2:])
    return _scaled({"lokr_w1": outer, "lokr_w2": inner}, _kron(outer, inner), 1)


def lokr_of_low_rank(shape, draw):
    tensors = {"lokr_w1_a": draw(8, RANK), "lokr_w1_b": draw(RANK, 2), "lokr_w2_a": draw(shape[0] // 8, RANK)}
    tensors["lokr_w2_b"] = draw(RANK, math.prod(shape[1:]) // 2)
    return _scaled(tensors, np.kron(*(tensors[f"lokr_w{n}_a"] @ tensors[f"lokr_w{n}_b"] for n in "12")))


def lokr_with_a_core(shape, draw):
    outer, core = draw(2, 4), draw(RANK, RANK, *shape[2:])
    up, down = draw(RANK, shape[0] // 2), draw(RANK, shape[1] // 4)
    tensors = {"lokr_w1": outer, "lokr_t2": core, "lokr_w2_a": up, "lokr_w2_b": down}
    return _scaled(tensors, _kron(outer, _tucker(core, up, down)))


def _glora(shape, draw, up, down):
    inputs, mixing_up, mixing_down = shape[1], draw(shape[1], RANK), draw(RANK, shape[1])
    added_up, added_down = draw(shape[0], RANK), draw(RANK, inputs)
    tensors = {f"a{up}": mixing_up, f"a{down}": mixing_down, f"b{up}": added_up, f"b{down}": added_down}
    tensors = {f"{name}.weight": values for name, values in tensors.items()}
    return _added(tensors, lambda weight: (weight @ mixing_up @ mixing_down + added_up @ added_down) * ALPHA / RANK)


def glora(shape, draw):
    return _glora(shape, draw, 1, 2)


def old_glora(shape, draw):
    return _glora(shape, draw, 2, 1)


def _turns(blocks, strength):
    """Here alpha limits the norm."""
    skew, identity = np.float64(blocks - blocks.swapaxes(-1, -2)), np.eye(blocks.shape[-1])
    skew *= min(1, ALPHA / np.linalg.norm(skew))
    return (1 - strength) * identity + strength * np.linalg.solve(identity - skew, identity + skew)


def _diagonal(blocks):
    count, size, _ = blocks.shape
    return np.einsum("ab,aij->aibj", np.eye(count), blocks).reshape(count * size, -1)


def oft(shape, draw):
    blocks = draw(shape[0] // 8, 8, 8)

    def merged(weight, strength):  # ComfyUI applies the strength twice
        return weight + strength * (np.tensordot(_diagonal(_turns(blocks, strength)).T, weight, 1) - weight)

    return {"oft_blocks": blocks, "alpha": np.float32(ALPHA)}, merged


def boft(shape, draw):
    blocks, rescale = draw(3, shape[0] // 4, 4, 4), 1 + draw(shape[0], *[1] * (len(shape) - 1))

    def merged(weight, strength):
        turned = weight
        for stage, own in enumerate(_turns(blocks, strength)):
            apart = 2 << stage
            order = sorted(range(shape[0]), key=lambda row: (row // (2 * apart), row % apart))
            shuffle = np.eye(shape[0])[order]
            turned = np.tensordot(shuffle.T @ _diagonal(own) @ shuffle, turned, 1)
        return weight + strength * (turned * rescale - weight)

    return {"oft_blocks": blocks, "rescale": rescale, "alpha": np.float32(ALPHA)}, merged


def _with_dora(kind, axis):
    def make(shape, draw):
        tensors, plain = kind(shape, draw)
        others = tuple(own for own in range(len(shape)) if own != axis)
        magnitudes = 1 + draw(*[size if own == axis else 1 for own, size in enumerate(shape)])

        def merged(weight, strength):
            changed = plain(weight, 1)
            lengths = np.sqrt(np.square(changed if axis else weight).sum(axis=others, keepdims=True))
            return weight + strength * (changed * magnitudes / lengths - weight)

        return tensors | {"dora_scale": magnitudes}, merged

    return make


def _whole(ending):
    def make(shape, draw):
        values = draw(*shape)
        return {
            ending: values
        }, lambda weight, strength: values if ending == "set_weight" else weight + strength * values

    return make


EITHER = {kind.__name__: kind for kind in (lora, loha, lokr, lokr_of_low_rank, oft, boft)}
EITHER |= {f"{kind.__name__}_with_dora": _with_dora(kind, 0) for kind in (lora, loha, lokr)}
EITHER |= {"lora_with_dora_by_column": _with_dora(lora, 1)}
EITHER |= {ending: _whole(ending) for ending in ("diff", "w_norm", "set_weight")}
LINEAR = EITHER | {kind.__name__: kind for kind in (glora, old_glora)}
CONVOLUTION = EITHER | {kind.__name__: kind for kind in (lora_with_a_core, loha_with_cores, lokr_with_a_core)}


def adapter_layer(kind, key, shape, seed=0):
    """The tensors, and a function from the weight and a strength to the merged weight."""
    tensors, merged = (LINEAR | CONVOLUTION)[kind](shape, _draws(seed))
    return {f"{key}.{ending}": values for ending, values in tensors.items()}, merged
