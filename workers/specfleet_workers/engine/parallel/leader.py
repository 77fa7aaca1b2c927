"""Rank 0, which alone talks to Redis. It starts the other ranks, and hands them every batch."""

import os
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import msgpack
import structlog
import torch.distributed as dist
from torch import Tensor

from specfleet_common.errors import FatalError, ending_of, first_line
from specfleet_common.settings import TargetSettings
from specfleet_workers.engine.batch import Batch, Decoder

# How long a worker that has lost a rank may take to leave in order.
_LEAVE_S = 5.0
# A collective fails a moment before the death behind it is known.
_CAUSE_S = 0.5

log = structlog.get_logger()


class Followers:
    """The processes of the other ranks. If one of them dies, the worker ends."""

    def __init__(self, settings: TargetSettings) -> None:
        self._folder = tempfile.TemporaryDirectory(
            prefix="specfleet-ranks-", ignore_cleanup_errors=True
        )
        self.folder = Path(self._folder.name)
        self._failure = ""
        self._has_failed = threading.Event()
        self._is_closed = threading.Event()
        # -P keeps the working directory off the path, where a user's file could hide a library.
        command = [sys.executable, "-P", "-m", "specfleet_workers.engine.follower"]
        self.processes = [
            subprocess.Popen(
                [*command, str(self.folder), str(rank)],
                stdin=subprocess.PIPE,  # its end tells a follower that we are gone
                stdout=subprocess.PIPE,  # for its last words
                process_group=0,  # Ctrl-C and a hang-up reach us alone
            )
            for rank in range(1, settings.tensor_parallel)
        ]
        self._pipes = [process.stdin for process in self.processes if process.stdin]
        for rank, process in enumerate(self.processes, 1):
            threading.Thread(target=self._watch, args=(rank, process), daemon=True).start()
        self._send(settings.model_dump(mode="json"))

    @property
    def have_failed(self) -> bool:
        return self._has_failed.is_set()

    def check(self) -> None:
        if self.have_failed:
            raise FatalError(self._failure)

    def leading(self, decoder: Decoder) -> Decoder:
        """Wraps a decoder, so that the followers run each batch with it."""

        def decode(batch: Batch) -> Tensor:
            self.check()
            try:
                self._send(batch.to_message())
                return decoder(batch)
            except Exception as error:
                self._has_failed.wait(_CAUSE_S)
                self.check()
                # The others are somewhere within this pass, and cannot be called back.
                raise FatalError(f"a pass failed on rank 0: {first_line(error)}") from error

        return decode

    def close(self) -> None:
        self._is_closed.set()
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.kill()  # it holds nothing but caches
            process.wait()
            with suppress(OSError):
                pipe.close()
        # NCCL would wait for the dead and for every graph. It ends with this process instead.
        if dist.is_initialized() and dist.get_backend() == "gloo":
            dist.destroy_process_group()
        self._folder.cleanup()

    def _send(self, message: object) -> None:
        data = msgpack.packb(message)
        for pipe in self._pipes:
            pipe.write(data)
            pipe.flush()

    def _watch(self, rank: int, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout
        with process.stdout:
            words = process.stdout.read().decode(errors="replace")
        code = process.wait()
        if self._is_closed.is_set() or self.have_failed:
            return
        self._failure = (
            f"rank {rank} failed: {words}" if words else f"rank {rank} {ending_of(code)}"
        )
        self._has_failed.set()
        # On GPUs, the main thread may be waiting for that rank, and nothing would wake it.
        if not self._is_closed.wait(_LEAVE_S):
            log.error(self._failure)
            self._folder.cleanup()
            os._exit(FatalError.exit_code)
