"""What admission costs as a request grows, and what a very large request costs its neighbours.

python -m benchmarks.admission sizes [MODEL]       CPU time, in this process, with no fleet
python -m benchmarks.admission neighbours URL      against a running gateway, as http://HOST:PORT
"""

import gc
import json
import statistics
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count, pairwise
from typing import Any

from specfleet_common.grammar.compiler import GrammarCompiler
from specfleet_common.grammar.constraint import translate
from specfleet_common.model.card import load_card
from specfleet_common.protocol.entry import encode_request, read_entry
from specfleet_common.protocol.request import Request
from specfleet_common.settings import TargetSettings
from specfleet_orchestrator.prompt.calls.grammar import translate_calls
from specfleet_orchestrator.prompt.preparer import Preparer

Json = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPEATS = 7
HI = {"role": "user", "content": "Hi"}
NAMES = count()  # a new one each time, so that no cache knows the grammar


def call(number: int, arguments: str = '{"city": "Paris"}') -> Json:
    return {"id": f"call_{number}", "function": {"name": "weather", "arguments": arguments}}


def result(number: int) -> Json:
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": "It is cloudy, and 14 C."}


def turns(size: int) -> Json:
    ask = {"role": "user", "content": "What is the weather in <b>Paris</b> today?"}
    rounds = ([ask, {"role": "assistant", "tool_calls": [call(n)]}, result(n)] for n in range(size))
    return {"messages": [message for messages in rounds for message in messages]}


def calls_at_once(size: int) -> Json:
    calling = {"role": "assistant", "tool_calls": list(map(call, range(size)))}
    return {"messages": [HI, calling, *map(result, range(size))]}


def record(size: int) -> Json:
    kinds: list[Json] = [
        {"type": "string", "description": "Some text."},
        {"type": "integer", "minimum": 0},
        {"enum": ["low", "high"]},
        {"type": "array", "items": {"type": "number"}},
    ]
    members = {f"field_{next(NAMES)}": kinds[n % len(kinds)] for n in range(size)}
    return {"type": "object", "properties": members, "required": list(members)[::2]}


def tools(size: int) -> Json:
    functions = ({"name": f"tool_{n}", "parameters": record(5)} for n in range(size))
    return {"messages": [HI], "tools": [{"function": function} for function in functions]}


def schema(size: int) -> Json:
    wanted = {"type": "json_schema", "json_schema": {"schema": record(size)}}
    return {"messages": [HI], "response_format": wanted}


SIZES: dict[str, tuple[Callable[[int], Json], list[int]]] = {
    "turns with a call": (turns, [20, 200, 2000]),
    "calls in one turn": (calls_at_once, [60, 600, 6000]),
    "tools": (tools, [12, 120]),
    "properties": (schema, [20, 200, 2000]),
}


def measure_sizes(model: str) -> None:
    card = replace(load_card(TargetSettings(model_name=model)), max_context=2**20)
    card.tokenizer.model_max_length = card.max_context
    preparer = Preparer(card, model, None)
    compiler = GrammarCompiler(card.tokenizer, card.vocab_size, card.eos_tokens)

    gc.freeze()
    gc.disable()  # as in the child that reads a large request

    def cpu_ms(data: bytes) -> float:
        gc.collect()
        started = time.process_time()
        request = read_entry([(b"json", data)]).request
        assert isinstance(request, Request), request
        preparer.prepare(request, 0)
        if constraint := request.constraint():
            compiler.compile(translate(constraint))
        elif request.tools:
            compiler.compile(translate_calls(request, preparer.encoder.tool_format, compiler))
        return 1000 * (time.process_time() - started)

    print(f"{'':18} {'size':>5} {'CPU ms':>8} {'times the last':>15}")
    for name, (make, sizes) in SIZES.items():
        last = None
        for size in sizes:
            cost = statistics.median(cpu_ms(encode_request(make(size))) for _ in range(REPEATS))
            print(f"{name:18} {size:5} {cost:8.1f} {f'{cost / last:.1f}' if last else '':>15}")
            last = cost


def large_bodies() -> Iterator[tuple[str, Json]]:
    text = "lorem ipsum " * 600_000
    calling = {"role": "assistant", "tool_calls": [call(0, json.dumps({"text": text}))]}
    yield "7 MB of content", {"messages": [HI | {"content": text}]}
    yield "7 MB of arguments", {"messages": [HI, calling, result(0)]}
    yield "80,000 messages", {"messages": [HI] * 80_000}
    yield "6,000 calls and results", calls_at_once(6000)
    yield "64 choices of 1,500 turns", turns(1500) | {"n": 64}
    yield "49,000 biases", {"logit_bias": dict.fromkeys(map(str, range(49_000)), 0.5)}
    yield "256 stop strings", {"stop": [f"{n:4}" * 256 for n in range(256)]}
    scored = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    yield "8,000 tokens with 20 logprobs", scored | {"max_tokens": 8000}


def post(url: str, data: bytes) -> Any:
    headers = {"content-type": "application/json"}
    try:
        return urllib.request.urlopen(
            urllib.request.Request(f"{url}/v1/chat/completions", data, headers)
        )
    except urllib.error.HTTPError as refusal:
        return refusal


def short_stream(url: str) -> tuple[float, float]:
    """Gives a short chat's time to its first token, and its longest pause after that."""
    body = {"messages": [HI], "max_tokens": 32, "ignore_eos": True, "stream": True}
    started = time.perf_counter()
    with post(url, json.dumps(body | {"logprobs": True}).encode()) as response:
        times = [time.perf_counter() for line in response if b'"bytes"' in line]
    return times[0] - started, max(later - earlier for earlier, later in pairwise(times))


def measure_neighbours(url: str) -> None:
    def send(data: bytes) -> tuple[int, float]:
        started = time.perf_counter()
        with post(url, data) as response:
            while response.read(2**16):
                pass
        return response.status, time.perf_counter() - started

    def show(name: str, outcome: str, streams: list[tuple[float, float]]) -> None:
        firsts, pauses = zip(*streams, strict=True)
        figures = (statistics.median(firsts), max(firsts), max(pauses))
        print(f"{name:30} {outcome:>14}", *(f"{1000 * one:10.0f}" for one in figures), flush=True)

    print(f"{'beside (times in ms)':30} {'which gets':>14} first token,    at most      pause")
    show("nothing", "", [short_stream(url) for _ in range(11)][1:])
    with ThreadPoolExecutor(1) as thread:
        for name, body in large_bodies():
            data = json.dumps({"messages": [HI], "max_tokens": 32} | body).encode()
            large = thread.submit(send, data)
            streams = [short_stream(url)]
            while not large.done():
                streams.append(short_stream(url))
            show(name, "{} in {:.1f} s".format(*large.result()), streams)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["sizes", *model] if len(model) <= 1:
            measure_sizes(*model or [MODEL])
        case ["neighbours", url]:
            measure_neighbours(url)
        case _:
            sys.exit(__doc__)
