"""OpenAI's text completions."""

from collections import Counter

from specfleet.gateway.endpoints.base import Endpoint, reasoning_fields
from specfleet.gateway.endpoints.bodies import CompletionBody
from specfleet_common.protocol.events import Generated, Json

_DEFAULT_MAX_TOKENS = 16


class CompletionsEndpoint(Endpoint[CompletionBody]):
    """The text dialect: raw prompts in, as text or token ids, and text out."""

    path = "/v1/completions"
    operation = "create_completion"
    body_type = CompletionBody
    absent_fields = (
        *("chat_template_kwargs", "top_logprobs"),
        *("tools", "tool_choice", "parallel_tool_calls"),
    )
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, data: Json) -> None:
        super().__init__(data)
        self._offsets: Counter[int] = Counter()  # characters of each choice's tokens so far

    def prompt_requests(self, shared: Json) -> list[Json]:
        self.renamed["prompt_token_ids"] = "prompt"
        request = {"max_tokens": _DEFAULT_MAX_TOKENS} | shared
        if self.body.logprobs is not None:
            request |= {"logprobs": True, "top_logprobs": self.body.logprobs}
        return [
            request | {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
            for prompt in self.body.prompt
        ]

    def choice(self, index: int, part: Generated, *, is_first: bool, is_whole: bool) -> Json:
        echo = self.requests[index]["prompt"] if self.body.echo and is_first else ""
        logprobs = None if part.logprobs is None else self._as_columns(index, part.logprobs)
        return {"logprobs": logprobs, "text": echo + part.text} | reasoning_fields(part)

    def _as_columns(self, index: int, logprobs: list[Json]) -> Json:
        offsets, tops = [], []
        for chosen in logprobs:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(chosen["token"])
            tops.append({one["token"]: one["logprob"] for one in [*chosen["top_logprobs"], chosen]})
        return {
            "tokens": [chosen["token"] for chosen in logprobs],
            "token_logprobs": [chosen["logprob"] for chosen in logprobs],
            "top_logprobs": tops,
            "text_offset": offsets,
        }
