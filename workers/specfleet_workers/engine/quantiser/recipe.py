"""How many bits each matrix of a model gets."""

from dataclasses import dataclass

# These are tiny, and choose experts or set how fast a recurrent state fades.
_KEPT_DENSE = {"router", "gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba"}


def takes_rounding(path: str) -> bool:
    return _KEPT_DENSE.isdisjoint(path.split("."))


@dataclass(frozen=True)
class Recipe:
    """The bits of a model's matrices, each 4, 5, 6 or 8. `Recipe(4, 4, 4)` is the smallest."""

    bits: int
    value_bits: int  # of attention's values, which are small and take rounding badly
    head_bits: int
    # A drafter's look-up stays dense, even if the head is tied to it. Its fingerprint stays too,
    # because its rounding never reaches an answer.
    is_for_target: bool = False

    def bits_of(self, path: str) -> int:
        special = {"lm_head": self.head_bits, "v_proj": self.value_bits}
        return special.get(path.rpartition(".")[2], self.bits)


TARGET_RECIPES = {
    "int4": Recipe(4, value_bits=6, head_bits=6, is_for_target=True),
    "int8": Recipe(8, value_bits=8, head_bits=8, is_for_target=True),
}
DRAFT_RECIPES = {
    "auto": Recipe(4, value_bits=6, head_bits=6),
    "int4": Recipe(4, value_bits=6, head_bits=6),
    "int8": Recipe(8, value_bits=8, head_bits=8),
}
