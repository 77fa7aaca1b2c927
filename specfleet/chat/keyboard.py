"""What a person types: lines with editing and history, and Ctrl-C during an answer."""

import asyncio
import signal
import sys
import termios
from collections.abc import Coroutine
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import structlog
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

_LOCAL_MODES = 3  # their place in a terminal's attributes

log = structlog.get_logger()
T = TypeVar("T")


class _LineDroppedError(Exception):
    """Ctrl-C at the prompt. A KeyboardInterrupt would end the event loop."""


class Keyboard:
    """Reads messages from a terminal. `history_file` keeps them for the next chat's Up key."""

    def __init__(self, history_file: Path | None) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._session = PromptSession[str](
            "> ",
            prompt_continuation="  ",
            history=_history(history_file),
            key_bindings=keys,
            output=create_output(always_prefer_tty=True),
            interrupt_exception=_LineDroppedError,
        )

    async def read(self) -> str | None:
        """Gives a message, nothing for Ctrl-C, or None for Ctrl-D."""
        try:
            return await self._session.prompt_async(handle_sigint=False)
        except _LineDroppedError:
            return ""
        except EOFError:
            return None


async def until_ctrl_c(work: Coroutine[Any, Any, T]) -> T | None:
    """Does `work`, or gives None if Ctrl-C stops it. Other keys wait, unseen, for the prompt."""
    task = asyncio.ensure_future(work)
    with ExitStack() as undo:
        stop = signal.signal(
            signal.SIGINT, lambda *_: task.get_loop().call_soon_threadsafe(task.cancel)
        )
        undo.callback(signal.signal, signal.SIGINT, stop)
        modes = termios.tcgetattr(sys.stdin)
        undo.callback(termios.tcsetattr, sys.stdin, termios.TCSANOW, list(modes))
        modes[_LOCAL_MODES] &= ~termios.ECHO
        termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            await asyncio.wait([task])
    return None if task.cancelled() else task.result()


def _history(file: Path | None) -> History:
    if file:
        try:
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.touch(mode=0o600)
            file.open("a").close()
            return FileHistory(file)
        except OSError as error:
            log.warning(f"cannot keep what you type in {file}: {error.strerror}")
    return InMemoryHistory()
