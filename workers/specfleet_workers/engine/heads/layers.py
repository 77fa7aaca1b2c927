"""The layers of a head that transformers has as a model of their own."""

from copy import deepcopy
from typing import Any

import torch
from transformers import AutoModel

from specfleet_workers.engine.models.stock import ATTENTION
from specfleet_workers.engine.weights.skeleton import avoid_host_reads


def empty_layers(config: Any) -> Any:
    """Gives transformers' `layers` and `norm` on the meta device, and its `rotary_emb`."""
    with torch.device("meta"):
        model: Any = AutoModel.from_config(
            deepcopy(config), dtype=torch.float32, attn_implementation=ATTENTION
        )
    del model.embed_tokens
    model.rotary_emb = type(model.rotary_emb)(model.config)
    avoid_host_reads(model)
    return model
