"""Times transformers' own `generate`: a JSON line in, a JSON line out, the setup first."""

import json
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from specfleet.bench.contenders.transformers import Setup
from specfleet.bench.record import Sample
from specfleet_common.errors import first_line
from specfleet_common.model.card import explain_failure, load_card
from specfleet_common.protocol.request import validate_request
from specfleet_common.settings import WorkerSettings
from specfleet_orchestrator.prompt.encoder import PromptEncoder

_LOOKUP_TOKENS = 10  # what transformers' documentation suggests


class _Stopwatch:
    """A streamer that times what it is handed: the prompt, and then each pass's tokens."""

    def __init__(self) -> None:
        self._started_at = time.perf_counter()
        self.puts: list[tuple[float, int]] = []

    def read(self) -> float:
        return time.perf_counter() - self._started_at

    def put(self, tokens: torch.Tensor) -> None:
        self.puts.append((self.read(), tokens.numel()))

    def end(self) -> None:
        pass


class _Models:
    """The target and its assistant, as transformers loads them."""

    def __init__(self, setup: Setup) -> None:
        target = setup.target
        if target.threads:
            torch.set_num_threads(target.threads)
        # As in our workers: cuDNN's attention would stall to plan for every new number of keys.
        torch.backends.cuda.enable_cudnn_sdp(False)
        best = "cuda" if torch.cuda.is_available() else "cpu"
        self._device = best if target.device == "auto" else target.device
        self._dtype = setup.dtype
        self._card = load_card(target)
        # Our own encoder, so that both sides get the same prompt tokens.
        self._encoder = PromptEncoder(self._card, target.chat_template)
        self._target = self._load(target)
        drafter = self._load(setup.draft) if setup.draft else None
        if drafter and drafter.config.vocab_size != (size := self._target.config.vocab_size):
            # transformers would take other padding, as Qwen2.5's sizes have, for another tokenizer.
            drafter.resize_token_embeddings(size, mean_resizing=False)
        self._modes: dict[str, dict[str, Any]] = {
            "transformers": {},
            "transformers-assisted": {"assistant_model": drafter},
            "transformers-lookup": {"prompt_lookup_num_tokens": _LOOKUP_TOKENS},
        }

    def describe(self) -> dict[str, Any]:
        dtype = str(self._target.dtype).removeprefix("torch.")
        return {"device": self._device, "dtype": dtype, "threads": torch.get_num_threads()}

    def generate(self, mode: str, body: dict[str, Any]) -> Sample:
        stopwatch = _Stopwatch()
        request = validate_request(body)
        prompt = self._encoder.encode(request)
        inputs = torch.tensor([prompt], device=self._device)
        output = self._target.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=request.max_tokens,
            eos_token_id=None if request.ignore_eos else list(self._card.eos_tokens) or None,
            do_sample=False,
            streamer=stopwatch,
            **self._modes[mode],
        )
        tokens = output[0, len(prompt) :].tolist()
        return Sample(
            seconds=stopwatch.read(),
            arrivals=stopwatch.puts[1:],
            text=self._card.tokenizer.decode(tokens, skip_special_tokens=True),
            token_ids=tokens,
            prompt_tokens=len(prompt),
            stats={"target_passes": len(stopwatch.puts) - 1},
        )

    def _load(self, settings: WorkerSettings) -> Any:
        with explain_failure(settings.model_name):
            model: Any = AutoModelForCausalLM.from_pretrained(
                settings.model_name,
                revision=settings.revision or "main",
                dtype=self._dtype,
                trust_remote_code=False,
            )
            return model.to(self._device)


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # a library's print must not pass for a reply
    transformers_logging.disable_progress_bar()
    models = None
    for line in sys.stdin:
        try:
            if models is None:
                models = _Models(Setup.model_validate_json(line))
                reply = models.describe()
            else:
                reply = models.generate(**json.loads(line)).model_dump()
        except Exception as error:  # `generate` raises many types
            reply = {"error": first_line(error)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
