"""The process of a rank other than the first: runs the leader's batches, and ends with it."""

import os
import shutil
import signal
import sys
import threading
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import msgpack
import structlog

from specfleet_common.errors import FatalError, first_line
from specfleet_common.settings import TargetSettings

_TIDY_S = 0.2


def main() -> None:
    _pass_on_sigterm(os.getppid())
    folder = Path(sys.argv[1])
    # The leader does the talking, and a library's print must not pass for our last words.
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    last_words = os.dup(1)
    os.dup2(2, 1)
    messages: SimpleQueue[Any] = SimpleQueue()
    (reader := threading.Thread(target=_read, args=(messages, folder), daemon=True)).start()
    try:
        _follow(int(sys.argv[2]), folder, messages)
    except Exception as error:
        os.write(last_words, first_line(error).encode(errors="replace"))
    finally:
        reader.join(_TIDY_S)  # if the leader's death was the cause
        os._exit(FatalError.exit_code)  # an orderly exit would wait for the other ranks


def _pass_on_sigterm(leader: int) -> None:
    """Sends a SIGTERM on to the leader, which alone can stop the worker in order."""

    def pass_on(number: int, _: object) -> None:
        if os.getppid() == leader:
            os.kill(leader, number)

    signal.signal(signal.SIGTERM, pass_on)


def _read(messages: SimpleQueue[Any], folder: Path) -> None:
    """Queues the leader's messages, and exits when they end.

    It is a thread, so that the leader's death is noticed while loading, or inside a collective.
    """
    for message in msgpack.Unpacker(os.fdopen(0, "rb", buffering=0)):
        messages.put(message)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _follow(rank: int, folder: Path, messages: SimpleQueue[Any]) -> None:
    # These take seconds, in which the leader may die or be interrupted.
    import torch

    from specfleet_workers.engine.batch import Batch
    from specfleet_workers.engine.loading import load_follower

    engine = load_follower(TargetSettings(**messages.get()), rank, folder)
    with torch.no_grad():
        while True:
            engine.decoder(Batch.from_message(messages.get(), engine.cache))
            if engine.device.type == "cuda":
                torch.cuda.synchronize()  # or a fault would show only once the leader went on


if __name__ == "__main__":
    main()
