"""Makes the layer that the model expects from one rank's part of it, by the style of the cut."""

from torch import Tensor

from specfleet_workers.engine.parallel.ranks import Ranks
from specfleet_workers.engine.weights.packing import Linear


def join(style: str, ranks: Ranks, height: int, part: Linear) -> Linear:
    """`height` is the number of outputs that the part has."""
    if style == "rowwise":
        return lambda x: ranks.sum(part(x))
    if style == "rowwise_split_input":
        return lambda x: ranks.sum(part(ranks.part(x, -1).contiguous()))
    if style == "colwise_gather_output":
        return lambda x: ranks.side_by_side(part(x))
    if style == "embedding_rowwise":  # each token is looked up by the rank that holds it
        return lambda ids: ranks.sum(part(ids % height) * (ids // height == ranks.rank)[..., None])
    return part  # a "rowwise" layer takes a "colwise" part as it is, and experts share one sum


def join_shuffled(style: str, ranks: Ranks, inputs: Tensor, part: Linear) -> Linear:
    """Joins a part whose groups are of scattered `inputs`, which any rank may have computed."""

    def product(x: Tensor) -> Tensor:
        whole = x if style == "rowwise_split_input" else ranks.side_by_side(x)
        return part(whole.index_select(-1, inputs))

    return product if style == "expert_rowwise" else lambda x: ranks.sum(product(x))
