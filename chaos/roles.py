"""What runs in the stage's processes. They are forked from one that has done these imports."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from specfleet.local import roles, signals
from specfleet.local.drafter import run_drafter
from specfleet_common.errors import FatalError
from specfleet_common.protocol.member import RoleName
from specfleet_common.redis.sentinels import Sentinels
from specfleet_common.settings import load_settings
from specfleet_orchestrator.queue import lua

SLOW_IMPORTS = ["tests.support.models", "transformers.models.llama.modeling_llama"]
SLOW_IMPORTS += ["specfleet_workers.service", "specfleet_orchestrator.service", __name__]
# At this signal, a process holds its GIL for so long.
HOLD_GIL, HOLD_GIL_S = signal.SIGUSR1, 4
_PASS_S = 0.03
_OWNER_CHECK = "if not (is_owner or is_trimmed) then return {NOT_OWNER} end"


def save_models(folder: Path) -> None:
    """Saves the tests' tiny target, a head, and a noisy copy as drafter, also with other ids."""
    import torch

    models = import_module("tests.support.models")
    import_module("transformers.utils.logging").disable_progress_bar()
    model = models.random_model(max_position_embeddings=16384)
    models.save(model, target := folder / "target")
    training = import_module("tests.support.heads.training")
    head = import_module("tests.support.heads.eagle3").Eagle3(str(target), [1, 2], num_outputs=300)
    texts = training.answered(str(target), torch.randint(3, 300, (16, 4)).tolist(), 16)
    training.train(head, texts, num_steps=20).save(folder / "head")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    models.save(model, folder / "draft")
    import_module("tests.support.vocabularies").save_permuted(model, folder / "translating")


def run(
    role: RoleName, flags: dict[str, object], log_file: Path, fence: bool, proxies: dict[int, int]
) -> None:
    """`proxies` gives the port of each Redis server's proxy."""
    with log_file.open("w") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    threading.Thread(target=_end_with_driver, daemon=True).start()
    signal.signal(HOLD_GIL, lambda *_: ctypes.PyDLL(None).sleep(HOLD_GIL_S))
    _go_through(proxies)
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
            elif role == "target":
                roles.run_target(settings)
            else:
                run_drafter(settings)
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


def _go_through(proxies: dict[int, int]) -> None:
    """Connects to the proxy of the server that the Sentinels name, as if through a NAT."""
    name_primary = Sentinels.primary

    async def name_proxy(sentinels: Sentinels) -> tuple[str, int]:
        host, port = await name_primary(sentinels)
        return host, proxies[port]

    Sentinels.primary = name_proxy  # type: ignore[method-assign, assignment]


def _remove_fence() -> None:
    """Lets an append skip the check of who owns the entry. It must still fit the stream's end."""
    source = lua.source
    assert _OWNER_CHECK in source("append")
    vars(lua)["source"] = lambda *names: source(*names).replace(_OWNER_CHECK, "")


def _end_with_driver() -> None:
    if driver := multiprocessing.parent_process():
        driver.join()
        os._exit(1)
