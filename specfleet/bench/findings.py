"""What a reader must know before trusting a run's figures."""

from collections import Counter

from specfleet.bench.record import Record
from specfleet.bench.summary import Summary, answers
from specfleet_common.errors import quote


def problems(record: Record, summary: Summary) -> list[str]:
    """What fails a run. Another engine rounds differently, so its other answers do not.

    Nor do those of a 16-bit target, whose rounding follows the shape of each pass.
    """
    errors = Counter(
        (turn.contender, sample.error)
        for turn in record.turns
        for sample in turn.samples
        if sample.error
    )
    found = [f"{name} failed {count} requests: {why}" for (name, why), count in errors.items()]
    return found if _flips_near_ties(record) else found + _differences(record, summary)


def _flips_near_ties(record: Record) -> bool:
    return any(dtype != "float32" for dtype in record.of_targets("dtype"))


def _differences(record: Record, summary: Summary) -> list[str]:
    return [
        f"{row.contender} differs from {record.reference} at concurrency {row.concurrency} "
        f"on {quote(row.differing)}"
        for row in summary.rows
        if row.differing
        and all(record.contenders[own].kind == "fleet" for own in (row.contender, record.reference))
    ]


def cautions(record: Record, summary: Summary) -> list[str]:
    found = [] if record.is_complete else ["the run ended early"]
    if _flips_near_ties(record):
        advice = "near ties flip in 16 bits; --target-dtype float32 checks that it is no more"
        found += [f"{line} ({advice})" for line in _differences(record, summary)]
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
