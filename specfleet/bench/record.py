"""What a run measured, as it is saved. Every figure is derived from this."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from specfleet.console.files import parse_json, read_text
from specfleet_common.errors import FatalError, cause, field_path

Kind = Literal["fleet", "transformers", "peer"]


class Case(BaseModel):
    """A request of the workload."""

    label: str
    is_json: bool
    # Who owes the same answer: a sampled one is only the fleet's to repeat, by its seed.
    same_for: Literal["all", "fleet", "nobody"]


class Sample(BaseModel):
    """One answer. Times are seconds since the request was sent."""

    case: int = 0
    error: str | None = None
    seconds: float = 0.0
    arrivals: list[tuple[float, int]] = []  # when, and how many tokens
    text: str = ""
    token_ids: list[int] | None = None
    prompt_tokens: int = 0
    stats: dict[str, Any] = {}  # by the names of the fleet's `stats`, as far as they are known

    @property
    def num_tokens(self) -> int:
        return sum(count for _, count in self.arrivals)

    @property
    def from_first_pass(self) -> list[tuple[float, int]]:
        """The arrivals, less a grammar's opening, which is sent before the prefill."""
        num_left = self.stats.get("opening_tokens", 0)
        for index, (_, count) in enumerate(self.arrivals):
            if (num_left := num_left - count) < 0:
                return self.arrivals[index:]
        return self.arrivals[-1:]

    @property
    def first_token_s(self) -> float:
        return self.from_first_pass[0][0] if self.arrivals else self.seconds


class Turn(BaseModel):
    """A stretch in which one contender has the machine. All do the turns of a `number` alike."""

    contender: str
    concurrency: int
    number: int
    seconds: float | None = None  # None if it was interrupted
    samples: list[Sample] = []

    @property
    def is_whole(self) -> bool:
        return self.seconds is not None and not any(sample.error for sample in self.samples)


class PrefixTrial(BaseModel):
    """The answers to two prompts with one prefix: the first to send it, and the next."""

    cold: Sample
    repeated: Sample


class ContenderInfo(BaseModel):
    """A contender's kind, and the settings that it ran with."""

    kind: Kind
    settings: dict[str, Any] = {}


class Record(BaseModel):
    """A whole run: its contenders, its cases and every sample."""

    format: Literal[1] = 1
    workload: str
    baseline: str
    is_complete: bool = False
    machine: dict[str, Any] = {}
    options: dict[str, Any] = {}
    contenders: dict[str, ContenderInfo] = Field(min_length=1)
    peak_memory_bytes: dict[str, int] = {}
    notes: list[str] = []
    cases: list[Case]
    turns: list[Turn] = []
    prefix_tokens: int | None = None
    prefix_trials: list[PrefixTrial] = []

    @property
    def reference(self) -> str:
        """The contender whose answers the others' are compared with."""
        return "plain" if "plain" in self.contenders else next(iter(self.contenders))

    def targets(self) -> list[dict[str, Any]]:
        """Lists the descriptions that the fleet's targets gave of themselves."""
        members = (m for one in self.contenders.values() for m in one.settings.get("members", []))
        return [member for member in members if member["role"] == "target"]

    def of_targets(self, field: str) -> list[str]:
        """Lists the values that the fleet's targets gave for one field of their descriptions."""
        return sorted({str(target[field]) for target in self.targets() if target.get(field)})


def answers(turns: Iterable[Turn]) -> list[Sample]:
    """Lists the samples of these turns that did not fail."""
    return [sample for turn in turns for sample in turn.samples if not sample.error]


def load_record(file: Path) -> Record:
    try:
        record = Record.model_validate(parse_json(read_text(file), file))
    except ValidationError as error:
        detail = error.errors()[0]
        problem = f"{field_path(detail)} {cause(detail)}".strip()
        raise FatalError(f"{file} is not a saved benchmark: {problem}") from None
    cases = range(len(record.cases))
    if any(sample.case not in cases for turn in record.turns for sample in turn.samples):
        raise FatalError(f"{file} is not a saved benchmark: a sample names no case")
    return record
