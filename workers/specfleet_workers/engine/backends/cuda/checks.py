"""The checks that every kernel's trial makes. Each raises with the cause that `status` shows."""

import torch


def check_can_run(device: torch.device, is_interpreted: bool) -> None:
    if device.type == "cpu" and not is_interpreted:
        raise ValueError("on a CPU it runs only in Triton's interpreter (TRITON_INTERPRET=1)")


def check_errors(errors: torch.Tensor, tolerance: float, subject: str = "it") -> None:
    """Takes relative errors against the portable path. One that is not a number fails."""
    if not (largest := float(errors.max())) <= tolerance:
        raise ValueError(
            f"{subject} differs from the portable path by {largest:.2g}, "
            f"where {tolerance:.2g} is allowed"
        )
