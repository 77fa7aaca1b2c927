import os

import pytest
import torch

from specfleet_workers.engine.backends.native import library, matrix
from tests.support import models

SANITIZERS = "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


@pytest.fixture(scope="module", autouse=True)
def kernels():
    """Three threads. In a process that has AddressSanitizer, also a build that uses it."""
    with pytest.MonkeyPatch.context() as patch:
        if "libasan" in os.environ.get("LD_PRELOAD", ""):
            patch.setattr(library, "_FLAGS", library._FLAGS + SANITIZERS)
            # It guards only what comes from malloc.
            patch.setattr(matrix, "allocate", lambda size: torch.zeros(size, dtype=torch.uint8))
        if not models.has_native_kernels():
            pytest.skip("needs cc with OpenMP")
        torch.set_num_threads(3)
        yield
    torch.set_num_threads(1)
