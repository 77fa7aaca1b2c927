"""What runs in the stage's processes. They are forked from one that has done these imports."""

import multiprocessing
import os
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from specfleet.local import roles, signals
from specfleet_common.errors import FatalError
from specfleet_common.protocol.member import RoleName
from specfleet_common.settings import load_settings
from specfleet_orchestrator.queue import lua

SLOW_IMPORTS = ["tests.support.models", "transformers.models.llama.modeling_llama"]
SLOW_IMPORTS += ["specfleet_workers.service", "specfleet_orchestrator.service", __name__]
_PASS_S = 0.03
_OWNER_CHECK = "if not (is_owner or is_trimmed) then return {NOT_OWNER} end"


def save_models(folder: Path) -> None:
    """Saves the tests' tiny target, and a noisy copy as its drafter."""
    import torch

    models = import_module("tests.support.models")
    import_module("transformers.utils.logging").disable_progress_bar()
    model = models.random_model(max_position_embeddings=16384)
    models.save(model, folder / "target")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    models.save(model, folder / "draft")


def run(role: RoleName, flags: dict[str, object], log_file: Path, fence: bool) -> None:
    with log_file.open("w") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    threading.Thread(target=_end_with_driver, daemon=True).start()
    if not fence:
        _remove_fence()
    if role == "target":
        _slow_passes()
    settings = load_settings(flags)
    try:
        with suppress(signals.Stopped):
            signals.stop_on_signals()
            if role == "orchestrator":
                roles.run_orchestrator(settings)
            else:
                roles.run_worker(role, settings)
    except FatalError as error:
        sys.exit(f"error: {error}")


def _slow_passes() -> None:
    """Slows a target down. The default policy asks only a drafter that is much quicker."""
    engine = import_module("specfleet_workers.engine.engine").Engine
    run_pass = engine.run

    def run_slowly(*arguments: object) -> object:
        time.sleep(_PASS_S)
        return run_pass(*arguments)

    engine.run = run_slowly


def _remove_fence() -> None:
    """Lets an append skip the check of who owns the entry. It must still fit the stream's end."""
    source = lua.source
    assert _OWNER_CHECK in source("append")
    vars(lua)["source"] = lambda *names: source(*names).replace(_OWNER_CHECK, "")


def _end_with_driver() -> None:
    if driver := multiprocessing.parent_process():
        driver.join()
        os._exit(1)
