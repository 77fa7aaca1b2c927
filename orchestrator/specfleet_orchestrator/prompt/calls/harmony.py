"""The grammar of a reply in gpt-oss's harmony format, which is a row of messages in channels.

    <|channel|>analysis<|message|>reasoning<|end|><|start|>assistant
    <|channel|>commentary<|message|>a preamble<|end|><|start|>assistant
    <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>

The answer is a message in the channel `final`. A call ends the reply, so there is one at most.
"""

from collections.abc import Mapping

from specfleet_common.model.tool_formats import (
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    RECIPIENT,
    START,
    ToolFormat,
)
from specfleet_orchestrator.prompt.calls.terms import ANY_TEXT, literal, marker, one_of


def harmony_rules(
    form: ToolFormat, arguments: Mapping[str, str], answer: str | None, *, is_continued: bool
) -> dict[str, str]:
    """Gives the rules from `reply` down, for these tools' arguments and this term for the answer.

    Without an answer, the reply must be a call. A continued one starts within the answer.
    """
    start, channel, constrain, message, end = (
        marker(form.tokens[name]) for name in (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    )
    commentary, analysis = f'{channel} "commentary"', f'{channel} "analysis"'
    # The model sometimes names this channel before the one that it means. Were that masked, its
    # reasoning would become a preamble, and its answer a call.
    false_start = f'({commentary} " to=assistant"?)?' if answer == ANY_TEXT else ""
    rules = {
        "rest": f'{ANY_TEXT} {end} {start} "assistant"',
        "thought": f"{false_start} {analysis} {message} rest",
        "preamble": f"{commentary} {message} rest",
        "content_type": f'" "? {constrain} "json" | " json"',
    }
    has_preamble = answer in (None, ANY_TEXT)  # it is text, and so would break a constraint
    endings = []
    if answer:
        kind = "" if answer == ANY_TEXT else "content_type?"
        endings.append(f'{false_start} {channel} "final" {kind} {message} {answer}')
    if arguments:
        # The model names the tool after either channel, and its template before.
        to, either = literal(RECIPIENT), one_of([commentary, analysis])
        rules["call"] = "\n  | ".join(
            f"({either} {to} {literal(name)} | {to} {literal(name)} {commentary}) "
            f"content_type? {message} {term}"
            for name, term in arguments.items()
        )
        endings.append("call")
    rules["reply"] = f"thought* {'preamble?' * has_preamble} ({' | '.join(endings)})"
    if is_continued:
        ways = [answer, "rest call" if arguments and has_preamble else None]
        rules["reply"] = " | ".join(filter(None, ways))
    return rules
