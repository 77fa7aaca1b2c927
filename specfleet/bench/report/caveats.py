"""What a reader must know before trusting a run's figures.

`differences` has a line for each of the fleet's modes whose answers are not the reference's.
"""

from collections import Counter

from specfleet.bench.record import Record, answers


def problems(record: Record, differences: list[str]) -> list[str]:
    """Lists what fails a run. Differences do not if near ties may flip."""
    errors = Counter(
        (turn.contender, sample.error)
        for turn in record.turns
        for sample in turn.samples
        if sample.error
    )
    found = [f"{name} failed {count} requests: {why}" for (name, why), count in errors.items()]
    return found if _flips_near_ties(record) else found + differences


def cautions(record: Record, differences: list[str]) -> list[str]:
    """Lists what makes the figures less sure, but does not fail the run."""
    found = [] if record.is_complete else ["the run ended early"]
    if _flips_near_ties(record):
        advice = "near ties flip in 16 bits; --target-dtype float32 checks that it is no more"
        found += [f"{line} ({advice})" for line in differences]
    by_name = {
        name: answers(turn for turn in record.turns if turn.contender == name)
        for name in record.contenders
    }
    lengths = {sample.case: sample.prompt_tokens for sample in by_name[record.reference]}
    for name, samples in by_name.items():
        if count := sum(bool(sample.stats.get("cached_tokens")) for sample in samples):
            found.append(f"{name} found part of {count} prompts in a cache")
        if record.contenders[name].settings.get("takes_salt") is False:
            found.append(f"{name} refuses cache_salt, so it may gain by earlier requests")
        if count := sum(lengths.get(s.case, s.prompt_tokens) != s.prompt_tokens for s in samples):
            found.append(f"{name} read {count} prompts of another length than {record.reference}")
    return found + record.notes


def _flips_near_ties(record: Record) -> bool:
    """Whether a target runs in 16 bits, with a rounding that follows the shape of each pass."""
    return any(
        (target.get("dtype") or "float32") != "float32"
        and not (target.get("tuning") or {}).get("same_bits")
        for target in record.targets()
    )
