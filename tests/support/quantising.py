"""What the quantiser makes of a model, as a source and as a dense twin."""

from pathlib import Path

import torch
from transformers import Conv1D

from specfleet_common.model.card import load_card
from specfleet_common.settings import TargetSettings
from specfleet_workers.engine import building
from specfleet_workers.engine.weights.quantised import QuantisedMatrix
from tests.support import models


def source_of(name, role=TargetSettings, **options):
    settings = role(model_name=name, **options)
    return building.open_source(load_card(settings), settings, torch.device("cpu"))


@torch.no_grad()
def save_with_twin(model, folder, quantize):
    """Saves a model, and a dense one that has its quantised weights. Gives both folders."""
    original = models.save(model, Path(folder) / "original")
    for name, weight in source_of(original, quantize=quantize).tensors.items():
        if isinstance(weight, QuantisedMatrix):
            _place_of(model, name.removesuffix(".weight")).copy_(weight.dense())
    return original, models.save(model, Path(folder) / "twin")


def _place_of(model, path):
    if ".experts." not in path:
        module = model.get_submodule(path)
        return module.weight.t() if isinstance(module, Conv1D) else module.weight
    owner, index, name = path.rsplit(".", 2)
    experts = model.get_submodule(owner)
    gate_up = experts.gate_up_proj[int(index)]
    down = experts.down_proj[int(index)]
    if "GptOss" in type(experts).__name__:
        gate, up, down = gate_up.T[0::2], gate_up.T[1::2], down.T
    elif "Llama4" in type(experts).__name__:
        gate, up, down = *gate_up.T.chunk(2), down.T
    else:
        gate, up = gate_up.chunk(2)
    return {"gate_proj": gate, "up_proj": up, "down_proj": down}[name]
