"""The two ways to hold a conversation: at a keyboard, and from lines of text."""

import asyncio
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console

from specfleet.chat.conversation import Conversation
from specfleet.chat.keyboard import Keyboard, until_ctrl_c
from specfleet.chat.markdown import AnswerView
from specfleet.console.answer import Rate, write_piece
from specfleet.console.terminal import printable
from specfleet_common.errors import FatalError
from specfleet_common.protocol.events import DoneEvent, ErrorEvent, LastEvent, TokensEvent

_LEAVE = ("/exit", "/quit", "/bye")
_HINT = "Ctrl-C stops an answer, Ctrl-D leaves, and /help says more."
_HELP = """\
Enter       send; Alt-Enter starts a new line, and pasted lines stay one message
Up, Ctrl-R  earlier messages, and a search of them
Ctrl-C      stop the answer, or drop the line
/clear      forget this conversation
/exit       leave, as Ctrl-D does"""


async def at_keyboard(
    conversation: Conversation, first: str | None, history_file: Path | None
) -> None:
    """Goes on until the person leaves. A failed answer is shown, and the chat goes on."""
    keyboard = Keyboard(history_file)
    _note(_HINT)
    text = await keyboard.read() if first is None else first
    while text is not None and (word := text.strip()) not in _LEAVE:
        if word == "/clear":
            conversation.clear()
            _note("forgot the conversation")
        elif word in ("/help", "/?"):
            _note(_HELP)
        elif word:
            rate = Rate()
            last = await until_ctrl_c(_answer(conversation, text, rate))
            if isinstance(last, ErrorEvent):
                _note(printable(f"error: {last.message} ({last.code})") + "\n", style="red")
            else:
                _note(_summary(last, rate) + "\n")
        text = await keyboard.read()


async def from_lines(conversation: Conversation, messages: Iterator[str]) -> None:
    """Answers each message as it comes. The first failure ends it, since later ones follow on."""
    async for text in _in_background(messages):
        if (word := text.strip()) in _LEAVE:
            return
        if word == "/clear":
            conversation.clear()
        elif word:
            rate = Rate()
            if isinstance(last := await _answer(conversation, text, rate), ErrorEvent):
                raise FatalError(f"{last.message} ({last.code})")
            _note(_summary(last, rate))


async def _answer(conversation: Conversation, text: str, rate: Rate) -> LastEvent:
    with ExitStack() as stack:
        console = Console()
        is_drawn = sys.stdout.isatty() and not console.is_dumb_terminal
        view = stack.enter_context(AnswerView(console)) if is_drawn else None

        def show(piece: TokensEvent) -> None:
            rate.add(piece)
            view.add(piece.reasoning, piece.text) if view else write_piece(piece)

        try:
            return await conversation.ask(text, show)
        finally:
            if rate.num_tokens and not view:
                print(flush=True)


def _summary(done: DoneEvent | None, rate: Rate) -> str:
    parts = [f"{rate.num_tokens} token{'' if rate.num_tokens == 1 else 's'}"]
    if rate.tokens_per_s:
        parts.append(f"{rate.tokens_per_s:.1f} tokens/s")
    if done and (passes := done.stats.get("target_passes")):
        parts.append(f"{len(done.token_ids) / passes:.1f} a pass")
    if not done or done.finish_reason == "cancelled":
        parts.append("stopped")
    elif done.finish_reason == "length":
        parts.append("cut short by --max-tokens or a full context")
    return ", ".join(parts)


def _note(text: str, style: str = "dim") -> None:
    Console(stderr=True).out(text, style=style, highlight=False)


async def _in_background(messages: Iterator[str]) -> AsyncIterator[str]:
    """Waits for each in a daemon thread. An executor's would keep a stopped process alive."""

    def read(future: Future[str | None]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(next(messages, None))
            except FatalError as error:
                future.set_exception(error)

    while True:
        threading.Thread(target=read, args=[future := Future[str | None]()], daemon=True).start()
        if (text := await asyncio.wrap_future(future)) is None:
            return
        yield text
