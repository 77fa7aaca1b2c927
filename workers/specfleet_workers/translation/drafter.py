"""The draft role for a target with another vocabulary."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from specfleet_common.drafting.calibration import Calibration
from specfleet_common.drafting.growth import TreeBuilder
from specfleet_common.drafting.likely import LikelyTokens, frequent_tokens
from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import ROOT
from specfleet_common.protocol.messages import DraftJob, Job, Reply
from specfleet_common.sampling import Sampling
from specfleet_common.settings import MAX_TREE_NODES
from specfleet_workers.context import Context
from specfleet_workers.draft import Drafting
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.transfer import Deferred, upload
from specfleet_workers.role import Task
from specfleet_workers.sampling.device.sampler import DeviceSampler
from specfleet_workers.sampling.guessing import (
    MAX_CHILDREN,
    as_guesses,
    best_guesses,
    without_draws,
)
from specfleet_workers.sampling.logits import unpack_masks
from specfleet_workers.translation.forecast import Forecast, Row
from specfleet_workers.translation.text import TranslatedText
from specfleet_workers.translation.translator import Translator
from specfleet_workers.translation.vocabulary import Tokens

# A row keeps so many of its likeliest tokens. Noise can lift one from far down.
_GREEDY_TOKENS, _SAMPLED_TOKENS = 32, 256
# Under noise, a token that may begin a longer one gets rows from this chance on.
_MERGING_CHANCE = 0.1
_MERGING_ROWS = 4


class TranslatingDrafter:
    """The role that drafts the target's tokens with a model that has others.

    A request's context and its tree are in the target's tokens, and its sequence in the drafter's.
    """

    jobs_wait: ClassVar[bool] = False

    def __init__(self, name: str, engine: Engine, translator: Translator) -> None:
        self._name = name
        self._engine = engine
        self._translator = translator
        self.sampler: DeviceSampler | None = None  # it ranks the target's tokens on the host
        self._frequent = frequent_tokens(engine.vocab_size, translator.drafter.names)
        self._calibrations: defaultdict[tuple[bool, ...], Calibration] = defaultdict(Calibration)

    def begin(self, job: Job, context: Context, previous: Task | None) -> Task:
        if not isinstance(job, DraftJob):
            raise ValueError("a drafter takes only draft jobs")
        if max(job.tokens, default=0) >= self._translator.target.size:
            raise ValueError("a token is outside the target's vocabulary")
        goes_on = job.base == len(context.tokens)
        context.follow(job.base, job.tokens)
        if goes_on and isinstance(previous, _TranslatedDrafting):
            previous.builder.learn(job.tokens)
            text = previous.text
            rows = text.extend(job.tokens, previous.forecast.rows)
        else:
            likely = LikelyTokens(self._frequent)
            text = TranslatedText(self._translator, context.sequence, context.tokens, likely)
            rows = {}
        setup = without_draws(context.setup)
        calibration = self._calibrations[context.setup.kind]

        def new_builder(limits: TreeLimits) -> TreeBuilder:
            return TreeBuilder(limits, setup, calibration, context.grammar, context.lookup)

        forecast = Forecast(self._translator, text.word, rows)
        room = max(0, self._engine.max_context - len(context.sequence.tokens))
        has_room = len(forecast.spelling(())) < room
        limits = replace(job.limits, max_depth=min(job.limits.max_depth, room) * has_room)
        return _TranslatedDrafting(
            *(self._name, job, context, new_builder(limits), {}, text.likely),
            vocab_size=self._translator.target.size,
            room=room,
            translator=self._translator,
            text=text,
            forecast=forecast,
            new_builder=new_builder,
            guessing=setup.sampling,
        )

    def advance(self, tasks: list[Task], logits: list[Tensor]) -> list[Deferred[Reply | None]]:
        drafts = cast(list[_TranslatedDrafting], tasks)
        return [task.read(part) for task, part in zip(drafts, logits, strict=True)]


@dataclass(kw_only=True)
class _TranslatedDrafting(Drafting):
    """One draft job, whose nodes each take as many rows as their spellings need: perhaps none."""

    translator: Translator
    text: TranslatedText
    forecast: Forecast
    new_builder: Callable[[TreeLimits], TreeBuilder]
    guessing: Sampling  # what its guesses are ranked under
    _masks: dict[Tokens, int] = field(default_factory=dict)  # in the drafter's tokens, by spelling

    def read(self, logits: Tensor) -> Deferred[Reply | None]:
        """Cuts a pass's rows down to their likeliest tokens, on the device."""
        tree = self.context.sequence.tree
        nodes = range(ROOT, len(tree))[-len(logits) :]
        spellings = [tuple(tree.path_tokens(node)) for node in nodes]
        choosing = logits
        if self._masks:
            allowed = unpack_masks([self._masks.get(one, -1) for one in spellings], logits)
            choosing = logits.masked_fill(~allowed, -torch.inf)
        if bias := self.guessing.logit_bias:
            by_token = np.zeros(self.vocab_size + 1, np.float32)
            by_token[np.minimum(bias.tokens, self.vocab_size)] = bias.values
            shifts = torch.from_numpy(by_token[self.translator.first_array])
            choosing = choosing + upload(shifts, logits.device)
        count = _GREEDY_TOKENS if self.guessing.greedy else _SAMPLED_TOKENS
        top = choosing.topk(min(count, logits.shape[1]), sorted=False)
        kept = logits.gather(1, top.indices).masked_fill_(top.values == -torch.inf, -torch.inf)
        # With no mask, what is cut off is too little to be worth the time of a sum.
        log_totals = (logits if self._masks else kept).logsumexp(1)
        return Deferred((top.indices, kept, log_totals), partial(self._take, spellings))

    def _take(
        self,
        spellings: list[Tokens],
        tokens: list[list[int]],
        logits: list[list[float]],
        log_totals: list[float],
    ) -> Reply | None:
        rows = map(Row.of, tokens, logits, log_totals)
        self.forecast.rows.update(zip(spellings, rows, strict=True))
        paths = self._running
        self._running = []
        self._unless_slow(partial(self._guess, paths))
        return self._after_pass()

    def _ask_for_root(self) -> None:
        self._ask_for_path(())
        if self._running:
            self._ask_for(self.builder.expected_end(ROOT))
            self._ask_for_likely_tokens()

    def _use_known(self) -> None:
        """Extends every node that has a row, though that may have been run for another."""
        while True:
            super()._use_known()
            paths = map(self.builder.path_tokens, self.builder.frontier())
            if not (ready := [path for path in paths if self._needs_no_pass(path)]):
                return
            self._guess(ready)

    def _needs_no_pass(self, path: Tokens) -> bool:
        """Whether it has a row, or there is no room for one."""
        spelling = self.forecast.spelling(path)
        if spelling in self.forecast.rows:
            return True
        tree = self.context.sequence.tree
        num_new = len(spelling) - len(tree.follow(spelling))
        return len(spelling) > self.room or len(tree) + num_new > MAX_TREE_NODES

    def _guess(self, paths: list[Tokens]) -> None:
        """Ranks the tokens after these paths, and again after any whose chances they revise."""
        forecast = self.forecast
        changed = forecast.add([path for path in paths if forecast.spelling(path) in forecast.rows])
        is_revised = not self.known.keys().isdisjoint(changed)
        if changed:
            rows = self.context.rows([list(path) for path in changed])
            logits = self._logits_of(changed, rows.masks if any(rows.closers) else None)
            (ranked,) = best_guesses([logits], [rows], [self.guessing], MAX_CHILDREN)
            self.known.update(zip(changed, map(as_guesses, ranked.get()), strict=True))
        self.known.update({path: [] for path in paths if path not in self.known})
        if is_revised:
            self.builder = self.new_builder(self.builder.limits)

    def _logits_of(self, paths: list[Tokens], masks: Sequence[int] | None) -> Tensor:
        """Gives rows over the target's vocabulary, on the scale of the drafter's logits."""
        logits = np.full((len(paths), self.vocab_size), -np.inf, np.float32)
        for index, path in enumerate(paths):
            weights = {t: w for t, w in self.forecast.weights[path].items() if w > 0}
            # A closer's chance depends on the tokens that its mask bars, so one stands for all.
            if masks and (rest := 1 - sum(weights.values())) > 0:
                barred = (~masks[index] & masks[index] + 1).bit_length() - 1
                if barred < self.vocab_size:
                    weights[barred] = weights.get(barred, 0.0) + rest
            log_total = self.forecast.log_total(path)
            logits[index, list(weights)] = [math.log(w) + log_total for w in weights.values()]
        return torch.from_numpy(logits)

    def _ask_for(self, end: int) -> None:
        path = self.builder.path_tokens(end)
        for size in range(1, len(path) + 1):
            self._ask_for_path(path[:size])
            if not self.guessing.greedy:
                self._ask_for_merging(path[: size - 1])

    def _ask_for_merging(self, parent: Tokens) -> None:
        """Asks for the children that may hide a longer token, whose noise is not theirs."""
        for token, weight in self.forecast.weights.get(parent, {}).items():
            if weight >= _MERGING_CHANCE:
                for start in self.text.merging.get(token, [])[:_MERGING_ROWS]:
                    self._ask_for_path((*parent, *start))

    def _ask_for_path(self, path: Tokens) -> None:
        if path in self.known or path in self._running or self._needs_no_pass(path):
            return
        node = ROOT
        for token in self.forecast.spelling(path):
            node = self.context.sequence.tree.add(node, token)
        self._running.append(path)

    def _ask_for_likely_tokens(self) -> None:
        rows = self.rows()
        masks = [self.translator.drafter_mask(mask) for mask in rows.masks or ()]
        self._masks = dict(zip(map(self.forecast.spelling, self._running), masks, strict=False))
        sequence = self.context.sequence
        num_rows = bool(sequence.num_uncached) + len(sequence.tree) - sequence.num_cached_nodes
        # A row within a token of the target's has no mask.
        needs_all = any(rows.closers) or num_rows > len(self._masks)
        sequence.wanted_tokens = self.likely.for_rows(masks, has_closers=needs_all)
