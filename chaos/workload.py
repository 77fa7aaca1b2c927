"""Seeded requests of every kind whose tokens a fault must not change."""

import random
from typing import Any

Body = dict[str, Any]
_WORDS = ("red", "green", "blue", "the quick", "brown fox", "lazy dog", "歪", "🌶")
_SCORED_SHARE = 0.2


def request(rng: random.Random, max_tokens: int) -> Body:
    text = " ".join(rng.choices(_WORDS, k=rng.randint(1, 12)))
    body: Body = {"seed": rng.getrandbits(53), "max_tokens": rng.randint(1, max_tokens)}
    if rng.random() < _SCORED_SHARE:  # long enough for several pieces, and often begun alike
        text = f"{' '.join(_WORDS * rng.randint(0, 20))} {text}"
        body["prompt_logprobs"] = rng.choice([0, 1, 20])
        body["max_tokens"] *= rng.randrange(2)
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
    # These name memories of earlier answers: three that fill, and one that is used once.
    scopes: list[Body] = [{}, {"tenant": "ann"}, {"tenant": "ann", "store": False}]
    scopes += [{"tenant": "ann", "cache_salt": "a"}, {"cache_salt": "a"}]
    body |= rng.choice([*scopes, {"cache_salt": str(body["seed"])}])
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


def prediction(rng: random.Random, answer: str) -> Body:
    """Gives a request whose answer is known a right, an edited or a useless prediction, or none."""
    start, end = sorted(rng.choices(range(len(answer) + 1), k=2))
    other = " ".join(rng.choices(_WORDS, k=rng.randint(0, 40)))
    edited = answer[:start] + rng.choice(["", other]) + answer[end:]
    wrapped = {"type": "content", "content": [{"type": "text", "text": answer}]}
    text = rng.choice([None, None, None, answer, wrapped, edited, other])
    return {} if text is None else {"prediction": text}
