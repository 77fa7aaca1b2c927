"""The fixed text around a call's arguments, and the places in a reply where calls may stand."""

from collections.abc import Mapping

from specfleet_common.model.tool_formats import (
    GEMMA_CALL,
    MISTRAL_ARGUMENTS,
    MISTRAL_ID,
    MISTRAL_ID_LENGTH,
    XML_FUNCTION,
    XML_NAME_END,
    ToolFormat,
)
from specfleet_common.protocol.request import Request
from specfleet_orchestrator.prompt.calls.llama import loose_call, opens_no_call
from specfleet_orchestrator.prompt.calls.terms import ANY_TEXT, literal, marker, one_of

_NEWLINE = literal("\n")
_MISTRAL_ID = f"/[a-zA-Z0-9]{{{MISTRAL_ID_LENGTH}}}/"


def may_skip_tag(request: Request, form: ToolFormat) -> bool:
    """Whether a reply that opens like a call is one. Not if its JSON answer could open so too."""
    return form.kind == "llama3" and (request.must_call or not request.constraint())


def text_without_calls(request: Request, form: ToolFormat) -> str:
    """Gives any text that opens no call, for a model that is shown tools but may call none."""
    terms = [ANY_TEXT, *(f"~({ANY_TEXT} {literal(tag)} {ANY_TEXT})" for tag in form.tags)]
    if form.kind == "llama3":
        terms.append(opens_no_call(tool.function.name for tool in request.tools))
    return " & ".join(terms)


def reply_rules(
    request: Request,
    form: ToolFormat,
    arguments: Mapping[str, str],
    loose_arguments: Mapping[str, str],
    answer: str | None,
) -> dict[str, str]:
    """Gives the rules from `reply` down, for these tools' arguments and this term for the answer.

    Without an answer, the reply must be calls. `loose_arguments` are for Llama's other spellings.
    """
    rules: dict[str, str] = {}
    calls = [_call(form, name, term) for name, term in arguments.items()]
    for place, (name, term) in enumerate(loose_arguments.items()):
        call, terminals = loose_call(form, place, name, term)
        calls.append(call)
        rules |= terminals
    opener = marker(form.opener)
    before, between, after = _frame(form)
    rules["call"] = "\n  | ".join(calls)
    rules["calls"] = f"call {f'({between} call)*' * request.may_call_again} {after}"
    opened = f"{opener} {before} calls"
    if not answer:
        rules["reply"] = f"{opener}? calls" if form.kind == "llama3" else opened
    elif answer != ANY_TEXT:
        rules["reply"] = f"{opened} | {answer}"
    elif form.kind == "llama3":
        rules["TEXT"] = f"{ANY_TEXT} & {opens_no_call(arguments)}"
        rules["reply"] = f"TEXT? | (TEXT? {opener})? calls"
    else:
        ways = [f"{ANY_TEXT}?"]
        ways += [f"{ANY_TEXT}? {opened}"] if isinstance(form.opener, int) else []
        for place, tag in enumerate(form.tags):
            rules[f"tag{place}[lazy]"] = f"{ANY_TEXT} {literal(tag)}"
            ways.append(f"tag{place} {before if tag == form.opener else ''} calls")
        rules["reply"] = " | ".join(ways)
    return rules


def _call(form: ToolFormat, name: str, arguments: str) -> str:
    if form.kind == "xml":
        return f"{literal(name + XML_NAME_END)} {arguments}"
    if form.kind == "gemma":
        return f"{literal(GEMMA_CALL + name)} {arguments}"
    if form.kind == "mistral":
        has_id = MISTRAL_ID in form.tokens
        call_id = f"({marker(form.tokens[MISTRAL_ID])} {_MISTRAL_ID})?" if has_id else ""
        return f"{literal(name)} {call_id} {marker(form.tokens[MISTRAL_ARGUMENTS])} {arguments}"
    end = '"}"'
    if form.kind == "mistral_list":
        end = one_of([end, " ".join([literal(', "id": "'), _MISTRAL_ID, literal('"}')])])
    return f'{literal(form.head(name).rstrip())} " " {arguments} {end}'


def _frame(form: ToolFormat) -> tuple[str, str, str]:
    """Gives what stands between the first opener and a call, between two, and after the last."""
    opener, closer = marker(form.opener), marker(form.closer)
    end = f"{_NEWLINE} {closer}"
    first = f"{_NEWLINE} {literal(XML_FUNCTION)}"
    return {
        "hermes": (_NEWLINE, f"{end} {_NEWLINE} {opener} {_NEWLINE}", end),
        # Templates differ in whether a newline stands between calls, and after the last.
        "xml": (first, f"{end} {_NEWLINE}? {opener} {first}", f"{end} {_NEWLINE}?"),
        "list": ('"["', '", "', f'"]" {closer}'),
        "llama3": ("", '"; "', ""),
        "mistral_list": ('("[" | " [")', '", "', '"]"'),
        "mistral": ("", opener, ""),
        "gemma": ("", f"{closer} {opener}", closer),
    }[form.kind]
