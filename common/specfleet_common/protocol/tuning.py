"""Which of the tuned parts a worker runs on."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tuning:
    """The parts of the CUDA backend that a worker uses, and those that failed their trial."""

    paged_attention: bool = False
    tiers: tuple[int, ...] = ()  # the widths that passes are padded to
    graphs: bool = False  # whether the tiers are captured
    tensor_parallel: int = 1
    switched_off: dict[str, str] = field(default_factory=dict)  # each part that failed, and why
    same_bits: bool = False  # a row's logits are equal to the bit in any tree or batch
    fused_layers: bool = False  # one kernel for each step between a layer's matrices
    sampling_kernels: bool = False
    draft_loop: bool = False  # a drafter or a head grows a tree without the host

    def warnings(self, worker: str) -> list[str]:
        return [
            f"{worker} has switched off {part}: {why}" for part, why in self.switched_off.items()
        ]

    def __str__(self) -> str:
        parts = ["paged attention"] if self.paged_attention else []
        if self.fused_layers:
            parts.append("fused layers")
        if self.tiers:
            parts.append(f"{'graphs' if self.graphs else 'padded tiers'} to {self.tiers[-1]} rows")
        if self.sampling_kernels:
            parts.append("sampling kernels")
        if self.draft_loop:
            parts.append("the draft loop")
        if self.same_bits:
            parts.append("the same bits")
        if self.tensor_parallel > 1:
            parts.append(f"{self.tensor_parallel} ranks")
        return ", ".join(parts)
