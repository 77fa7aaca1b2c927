"""The look-up of a token's first row."""

import torch

from specfleet_workers.engine.weights.packing import Linear, Packer


def scaled_embedding(path: str, packer: Packer) -> Linear:
    """Packs an embedding, with the factor that transformers' module of it applies, if any."""
    factor = getattr(packer.source.skeleton.get_submodule(path), "scalar_embed_scale", None)
    embed = packer.embedding(path)
    if factor is None:
        return embed
    scale = torch.tensor(factor).to(packer.device, packer.dtype)
    return lambda tokens: embed(tokens) * scale
