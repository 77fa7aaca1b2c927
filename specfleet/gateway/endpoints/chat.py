"""OpenAI's chat completions."""

from specfleet.gateway.endpoints.base import Endpoint, reasoning_fields
from specfleet.gateway.endpoints.bodies import ChatBody
from specfleet_common.protocol.events import Generated, Json


class ChatEndpoint(Endpoint[ChatBody]):
    """The chat dialect: messages in, and an assistant's message or its deltas out."""

    path = "/v1/chat/completions"
    operation = "create_chat_completion"
    body_type = ChatBody
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def prompt_requests(self, shared: Json) -> list[Json]:
        body = self.body
        request = shared | {"messages": [message.request_fields() for message in body.messages]}
        if body.max_completion_tokens:
            request["max_tokens"] = body.max_completion_tokens
            self.renamed["max_tokens"] = "max_completion_tokens"
        variables = request.get("chat_template_kwargs", {})
        if (effort := body.reasoning_effort) and isinstance(variables, dict):
            wanted = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
            request["chat_template_kwargs"] = wanted | variables
        return [request]

    def choice(self, index: int, part: Generated, *, is_first: bool, is_whole: bool) -> Json:
        message: Json = {"role": "assistant", "content": "", "refusal": None} if is_first else {}
        if part.text or (is_whole and part.tool_calls):
            message["content"] = part.text or None
        message |= reasoning_fields(part)
        if part.tool_calls:
            message["tool_calls"] = part.tool_calls
        fields = {"message" if is_whole else "delta": message}
        if part.logprobs is not None:
            fields["logprobs"] = {"content": list(map(_without_id, part.logprobs)), "refusal": None}
        return fields


def _without_id(logprob: Json) -> Json:
    kept = {name: logprob[name] for name in ("token", "logprob", "bytes")}
    if "top_logprobs" in logprob:
        kept["top_logprobs"] = list(map(_without_id, logprob["top_logprobs"]))
    return kept
