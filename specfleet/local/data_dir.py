"""The folder in which a local fleet's Redis keeps requests and results between runs."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import structlog

from specfleet_common.errors import FatalError
from specfleet_common.model.gguf.names import absolute_name
from specfleet_common.settings import Settings

log = structlog.get_logger()


def state_folder(settings: Settings) -> Path:
    state_home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    return (settings.data_dir or state_home / "specfleet").expanduser().absolute()


@contextmanager
def data_folder(settings: Settings) -> Iterator[Path]:
    """Yields the fleet's folder, and keeps it locked.

    Each namespace and model has one, since another model could not go on with its requests.
    """
    root = state_folder(settings)
    model = Path(settings.target.model_name)
    full_name = os.fsencode(absolute_name(settings.target.model_name))
    name = f"{settings.namespace}-{model.name[:64]}-{hashlib.sha256(full_name).hexdigest()[:8]}"
    for number in count(1):
        folder = root / (name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds users' prompts
            lock = (folder / "lock").open("w")
        except OSError as error:
            raise FatalError(
                f"cannot keep requests in {folder}: {error.strerror}; choose another --data-dir"
            ) from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # two servers would ruin one log
                log.warning(f"another fleet is using {folder}, so this one takes the next folder")
                continue
            yield folder
            return
