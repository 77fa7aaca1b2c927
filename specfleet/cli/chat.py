"""`specfleet chat`: a conversation in the terminal."""

import sys
from typing import Annotated

from typer import Argument, Context, Option

from specfleet.chat.conversation import Conversation
from specfleet.cli import asking, flags
from specfleet.client.session import Session, check
from specfleet.console.files import read_lines, read_text
from specfleet.local import signals
from specfleet.local.data_dir import state_folder
from specfleet_common.errors import FatalError, RequestError
from specfleet_common.settings import Settings

_ANY_CHAT = [{"role": "user", "content": "?"}]


@flags.with_settings(flags.FLEET)
def chat(
    settings: Settings,
    context: Context,
    message: Annotated[
        str | None, Argument(help="A first message. Piped input is added to it, whole.")
    ] = None,
    system: asking.System = None,
    think: Annotated[
        bool | None, Option("--think/--no-think", help="For a model that can do either.")
    ] = None,
    max_tokens: asking.MaxTokens = None,
    temperature: asking.Temperature = None,
    top_k: asking.TopK = None,
    top_p: asking.TopP = None,
    min_p: asking.MinP = None,
    presence_penalty: asking.PresencePenalty = None,
    repetition_penalty: asking.RepetitionPenalty = None,
    seed: asking.Seed = None,
    speculation: asking.Speculation = "auto",
    tenant: asking.Tenant = None,
    history: Annotated[bool, Option(help="Keep what you type, for the Up key next time.")] = True,
    drafts: flags.Drafts = 1,
) -> None:
    """Talk to the model. Piped, each line is a message. With no Redis URL, start a fleet for it."""
    from specfleet.chat import loop  # its libraries would slow every command's start

    fields = asking.request_fields(context)
    if think is not None:
        fields["chat_template_kwargs"] = {"enable_thinking": think}
    # A wrong option is refused before any model loads.
    if isinstance(checked := check(fields | {"messages": _ANY_CHAT}), RequestError):
        raise FatalError(f"{checked} ({checked.code})")

    async def talk(session: Session) -> None:
        conversation = Conversation(session, system, fields)
        if sys.stdin.isatty():
            file = state_folder(settings) / "chat_history" if history else None
            await loop.at_keyboard(conversation, message, file)
        else:
            await loop.from_lines(
                conversation, read_lines(None) if whole is None else iter([whole])
            )

    is_whole = message is not None and not sys.stdin.isatty()
    whole = "\n\n".join(filter(None, (message, read_text(None)))) if is_whole else None
    signals.run(asking.with_session(settings, drafts if speculation == "auto" else 0, talk))
