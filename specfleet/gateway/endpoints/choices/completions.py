"""OpenAI's text completions."""

from specfleet.gateway.endpoints.choices.bodies import CompletionBody
from specfleet.gateway.endpoints.choices.columns import Columns
from specfleet.gateway.endpoints.choices.endpoint import ChoicesEndpoint, reasoning_fields
from specfleet_common.protocol.events import Generated, Json, StartEvent

_DEFAULT_MAX_TOKENS = 16


class CompletionsEndpoint(ChoicesEndpoint[CompletionBody]):
    """The text dialect: raw prompts in, as text or token ids, and text out."""

    path = "/v1/completions"
    operation = "create_completion"
    body_type = CompletionBody
    request_fields = ChoicesEndpoint.request_fields - {
        *("chat_template_kwargs", "top_logprobs"),
        *("tools", "tool_choice", "parallel_tool_calls"),
    }
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    has_one_prompt = False

    def prompt_requests(self, body: CompletionBody, shared: Json) -> list[Json]:
        self.renamed["prompt_token_ids"] = "prompt"
        self._echoes = body.echo
        self._num_tops = body.logprobs
        self._columns: dict[int, Columns] = {}
        request = {"max_tokens": _DEFAULT_MAX_TOKENS} | shared
        if body.logprobs is not None:
            request |= {"logprobs": True, "top_logprobs": body.logprobs}
        if body.echo:
            request |= _for_echo(body, request)
        return [
            request | {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
            for prompt in body.prompt
        ]

    def choice(self, index: int, part: Generated, start: StartEvent | None) -> Json:
        echo = self._echo(index, start) if start else ""
        return {"text": echo + part.text} | reasoning_fields(part)

    def logprobs(self, index: int, part: Generated, start: StartEvent) -> Json | None:
        echoed = part.prompt_logprobs if self._echoes else None
        if self._num_tops is None or (echoed is None and part.logprobs is None):
            return None
        if index not in self._columns:
            self._columns[index] = Columns(self._echo(index, start), self._num_tops)
        return self._columns[index].add(echoed or [], part.logprobs or [])

    def _echo(self, index: int, start: StartEvent) -> str:
        return str(self.requests[index].get("prompt", start.prompt_text)) if self._echoes else ""


def _for_echo(body: CompletionBody, request: Json) -> Json:
    """Asks the fleet for the prompt's text and log-probabilities, where the answer shows them."""
    fields: Json = {} if isinstance(body.prompt[0], str) else {"return_prompt": True}
    asked = request.get("prompt_logprobs")
    if body.logprobs is not None and (asked is None or asked in range(body.logprobs)):
        return fields | {"prompt_logprobs": body.logprobs}
    if asked is None and request["max_tokens"] == 0:
        return fields | {"max_tokens": None, "tokenize_only": True}
    return fields
