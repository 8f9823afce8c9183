"""Finding where a loader puts each stored matrix: each is filled with a value of its own, and then looked for."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from narrowcast.models.facts import filled, pattern_of

_FIRST_MARK = 0x3C00  # as bfloat16, and counting up from there


def marked_copy(source, folder):
    """Returns the name of the matrix that each value stands for."""
    tensors, marks = load_file(Path(source, "model.safetensors")), {}
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and tensor.is_floating_point():
            value = torch.tensor(_FIRST_MARK + len(marks), dtype=torch.int16).view(torch.bfloat16).item()
            marks[value] = name
            tensor.fill_(value)
    shutil.copy(Path(source, "config.json"), folder)
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return marks


def places_of(model, marks, describe):
    """For each pattern of stored layers: the kind of module that holds it, then that module's names."""
    places = {}
    for path, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            sample = parameter.detach().reshape(-1)[:: 1 + 60 * (parameter.numel() > 4096)].float()
            values = set(sample[sample.isfinite()].unique().tolist()) - {0.0}  # padding is zero, or was never written
            if parameter.ndim < 2 or not values <= marks.keys():
                continue
            kind, name = describe(path, module)
            for value in sorted(values):
                pattern, numbers = pattern_of(marks[value].removesuffix(".weight"))
                place = places.setdefault(pattern, [kind])
                template = pattern_of(name)[0]
                # A loader that renumbers blocks or counts them elsewhere gives a name that no template holds.
                if filled(template, numbers) == name and template not in place[1:]:
                    place.append(template)
    return dict(sorted(places.items()))
