"""What a reader must know before trusting a run's figures."""

from collections import Counter

from common.errors import quote
from specfleet.bench.record import Record
from specfleet.bench.summary import Summary, answers


def problems(record: Record, summary: Summary) -> list[str]:
    """What fails a run. Another engine rounds differently, so its other answers do not."""
    errors = Counter(
        (turn.contender, sample.error)
        for turn in record.turns
        for sample in turn.samples
        if sample.error
    )
    found = [f"{name} failed {count} requests: {why}" for (name, why), count in errors.items()]
    if record.contenders[record.reference].kind == "fleet":
        found += [
            f"{row.contender} differs from {record.reference} at concurrency {row.concurrency} "
            f"on {quote(row.differing)}"
            for row in summary.rows
            if row.differing and record.contenders[row.contender].kind == "fleet"
        ]
    return found


def cautions(record: Record) -> list[str]:
    found = [] if record.is_complete else ["the run ended early"]
    by_name = {
        name: answers(turn for turn in record.turns if turn.contender == name)
        for name in record.contenders
    }
    lengths = {sample.case: sample.prompt_tokens for sample in by_name[record.reference]}
    for name, samples in by_name.items():
        if count := sum(bool(sample.stats.get("cached_tokens")) for sample in samples):
            found.append(f"{name} found part of {count} prompts in a cache")
        if count := sum(lengths.get(s.case, s.prompt_tokens) != s.prompt_tokens for s in samples):
            found.append(f"{name} read {count} prompts of another length than {record.reference}")
    return found + record.notes
