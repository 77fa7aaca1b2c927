"""Where requests' time went and what it gave, for `specfleet top` and `specfleet trace`."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Self

# Of a request's span.
PROFILE_PREFIX = "specfleet.profile."
SETUP_PREFIX = "specfleet.setup."


@dataclass
class Profile:
    """Sums over a request, or over all requests for some seconds. Any two can be added."""

    # Each moment of a request counts in exactly one of these.
    intake_s: float = 0  # until an orchestrator took it
    slot_s: float = 0
    prepare_s: float = 0
    no_target_s: float = 0
    prompt_s: float = 0  # rounds that had a prefill
    draft_s: float = 0  # the wait for trees. What is drafted during a pass costs none
    verify_s: float = 0
    other_s: float = 0  # the orchestrator's work between those
    takeover_s: float = 0  # all the time before this owner's

    # Parts of the above.
    kv_short_s: float = 0  # of prompt and verify, while the target's requests outgrew its cache
    others_prompts_s: float = 0  # of verify, which other requests' prompts added to its passes
    hop_s: float = 0  # of verify, in Redis and the orchestrator

    refusals: float = 0  # requests that were found wrong before they ran
    passes: float = 0
    prompt_tokens: float = 0
    cached_tokens: float = 0
    # Output tokens, by source.
    target_tokens: float = 0
    model_tokens: float = 0
    head_tokens: float = 0
    lookup_tokens: float = 0
    memory_tokens: float = 0
    prediction_tokens: float = 0
    guessed_tokens: float = 0  # by a release that did not say which of those five
    forced_tokens: float = 0

    # After the first pass.
    decode_s: float = 0
    saved_s: float = 0  # how much longer plain decoding is estimated to take

    # The rounds that had no prefill, and sums over them.
    rounds: float = 0
    pass_s: float = 0
    plain_pass_s: float = 0  # what those passes would have taken with a row for each request
    batch_size: float = 0
    row_price: float = 0  # the share of a plain pass that a guess for each request adds
    full_rounds: float = 0  # in which more requests would have gained the target little
    # Each of those rounds counts in one of these.
    off_rounds: float = 0  # speculation was off
    drafter_rounds: float = 0
    head_rounds: float = 0
    late_rounds: float = 0  # the drafter was late or failed, or was resting after that
    unpaid_rounds: float = 0  # there was a drafter or head, and it would not have paid
    unaided_rounds: float = 0  # there was none

    @classmethod
    def total(cls, profiles: Iterable[Self]) -> Self:
        sums = dict.fromkeys((field.name for field in fields(cls)), 0.0)
        for profile in profiles:
            for name, value in vars(profile).items():
                sums[name] += value
        return cls(**sums)

    @property
    def queue_s(self) -> float:
        return self.intake_s + self.slot_s + self.prepare_s + self.no_target_s

    @property
    def total_s(self) -> float:
        running_s = self.prompt_s + self.draft_s + self.verify_s + self.other_s
        return self.queue_s + running_s + self.takeover_s

    @property
    def gain(self) -> float | None:
        """The estimated decode rate, over that of plain decoding at the same load."""
        if not (self.rounds and self.decode_s > 0 and self.decode_s + self.saved_s > 0):
            return None
        return 1 + self.saved_s / self.decode_s


@dataclass
class Setup:
    """What advice has to know of a fleet. An empty value is one that is not known."""

    max_running: int = 0
    is_quantised: bool = False
    # Of the target that was last used.
    device: str = ""
    kernel: str = ""
    kv_tokens: int = 0
    has_no_prefix_cache: bool = False
    # Of the drafter that was last asked.
    drafts_ahead: bool = False
    shares_cores: bool = False
