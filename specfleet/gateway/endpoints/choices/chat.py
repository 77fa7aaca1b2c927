"""OpenAI's chat completions."""

from specfleet.gateway.endpoints.answer import openai_logprobs
from specfleet.gateway.endpoints.choices.bodies import ChatBody, clean_tools
from specfleet.gateway.endpoints.choices.endpoint import ChoicesEndpoint, reasoning_fields
from specfleet.gateway.endpoints.fields import with_reasoning
from specfleet_common.protocol.events import DoneEvent, Generated, Json, StartEvent


class ChatEndpoint(ChoicesEndpoint[ChatBody]):
    """The chat dialect: messages in, and an assistant's message or its deltas out."""

    path = "/v1/chat/completions"
    operation = "create_chat_completion"
    body_type = ChatBody
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    has_one_prompt = True

    def prompt_requests(self, body: ChatBody, shared: Json) -> list[Json]:
        messages = [message.request_fields() for message in body.messages]
        return [with_reasoning(clean_tools(shared), body.reasoning_effort) | {"messages": messages}]

    def choice(self, index: int, part: Generated, start: StartEvent | None) -> Json:
        is_whole = isinstance(part, DoneEvent)
        message: Json = {"role": "assistant", "content": "", "refusal": None} if start else {}
        if part.text or (is_whole and part.tool_calls):
            message["content"] = part.text or None
        message |= reasoning_fields(part)
        if part.tool_calls:
            message["tool_calls"] = part.tool_calls
        return {"message" if is_whole else "delta": message}

    def logprobs(self, index: int, part: Generated, start: StartEvent) -> Json | None:
        if part.logprobs is None:
            return None
        return {"content": openai_logprobs(part.logprobs), "refusal": None}
