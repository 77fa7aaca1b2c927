"""Seeded requests of every kind whose tokens a fault must not change."""

import random
from typing import Any

Body = dict[str, Any]
_WORDS = ("red", "green", "blue", "the quick", "brown fox", "lazy dog", "歪", "🌶")


def request(rng: random.Random, max_tokens: int) -> Body:
    text = " ".join(rng.choices(_WORDS, k=rng.randint(1, 12)))
    body: Body = {"seed": rng.getrandbits(53), "max_tokens": rng.randint(1, max_tokens)}
    body |= rng.choice([{"prompt": text}, {"messages": [{"role": "user", "content": text}]}])
    body |= rng.choice(
        [
            {"temperature": 0},
            {"temperature": 0, "repetition_penalty": 1.2},
            {"temperature": 1},
            {"temperature": 0.7, "presence_penalty": 0.5},
        ]
    )
    body |= rng.choice([{}, {}, {"logprobs": True, "top_logprobs": 2}, {"speculation": "off"}])
    names = rng.sample(_WORDS, 3)
    kinds = [{"type": "boolean"}, {"type": "string", "maxLength": rng.randint(1, 20)}]
    schema = {"type": "object", "properties": {n: rng.choice(kinds) for n in names}}
    record = {"type": "json_schema", "json_schema": {"schema": schema | {"required": names}}}
    choices: list[Body] = [
        {},
        {"ignore_eos": True},
        {"response_format": record},
        {"response_format": record, "jump_forward": "off"},
        # Much of its text could become a stop string, and so is held back.
        {"regex": f"(({'|'.join(names)}) ){{20}}", "stop": [" ".join(names)]},
    ]
    return body | rng.choice(choices)
