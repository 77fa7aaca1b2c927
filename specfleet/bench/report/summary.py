"""The figures of a run, by one definition for every contender."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from specfleet.bench.record import Record, Sample, Turn, answers
from specfleet.bench.report.caveats import cautions, problems
from specfleet_common.errors import quote

Figure = float | None  # None where nothing was measured
_Turns = dict[tuple[str, int], list[Turn]]  # by contender and concurrency
Rate = Callable[[list[Turn]], Figure]


@dataclass(frozen=True)
class RoundTime:
    """The parts of a round, as means over the rounds after the first."""

    round_ms: float
    draft_ms: float
    pass_ms: float
    queue_ms: float
    orchestrator_ms: float


@dataclass(frozen=True)
class Row:
    """One contender's figures at one concurrency. Ratios are against the baseline."""

    contender: str
    concurrency: int
    requests: int
    failed: int
    tokens: int
    decode_rate: Figure
    decode_ratio: Figure
    request_s: Figure
    request_ratio: Figure
    throughput: Figure
    throughput_ratio: Figure
    throughput_ratio_to_one: Figure
    first_token_p50_s: Figure
    first_token_p99_s: Figure
    between_tokens_p50_s: Figure
    between_tokens_p99_s: Figure
    tokens_a_pass: Figure
    forced_share: Figure
    compared: int
    differing: list[str]
    round: RoundTime | None


@dataclass(frozen=True)
class Lead:
    """The first of the fleet's modes against the fastest of another kind, one request at a time."""

    contender: str
    rival: str
    decode_ratio: Figure
    request_ratio: Figure
    first_token_ratio: Figure


@dataclass(frozen=True)
class PrefixFigures:
    """The median time to the first token, without and with the prefix in the cache."""

    cold_s: float
    repeated_s: float
    ratio: Figure
    cached_tokens: int


@dataclass(frozen=True)
class Summary:
    """All that is derived from a record. The field names are keys of the saved JSON."""

    rows: list[Row]
    leads: list[Lead]
    prefix: PrefixFigures | None
    cautions: list[str]
    problems: list[str]


def summarise(record: Record) -> Summary:
    turns: _Turns = defaultdict(list)
    for turn in record.turns:
        turns[turn.contender, turn.concurrency].append(turn)
    rows = [
        _row(record, turns, name, concurrency)
        for concurrency in sorted({turn.concurrency for turn in record.turns})
        for name in record.contenders
        if any(turn.samples for turn in turns[name, concurrency])
    ]
    # Another engine rounds differently, so only the fleet's modes owe each other the same answers.
    differences = [
        f"{row.contender} differs from {record.reference} at concurrency {row.concurrency} "
        f"on {quote(row.differing)}"
        for row in rows
        if row.differing and _are_fleets(record, row.contender, record.reference)
    ]
    caveats = cautions(record, differences), problems(record, differences)
    return Summary(rows, _leads(record, turns), _prefix(record), *caveats)


def _are_fleets(record: Record, *names: str) -> bool:
    return all(record.contenders[name].kind == "fleet" for name in names)


def _row(record: Record, turns: _Turns, name: str, concurrency: int) -> Row:
    measured, baseline = turns[name, concurrency], turns[record.baseline, concurrency]
    samples = answers(measured)
    first_tokens = [sample.first_token_s for sample in samples]
    gaps = [gap for sample in samples for gap in _gaps(sample)]
    counted = [sample for sample in samples if "target_passes" in sample.stats]
    num_tokens = sum(sample.num_tokens for sample in samples)
    is_fleet = _are_fleets(record, name)
    verdicts = _compare(record, name, samples, answers(turns[record.reference, concurrency]))
    return Row(
        contender=name,
        concurrency=concurrency,
        requests=len(samples),
        failed=sum(len(turn.samples) for turn in measured) - len(samples),
        tokens=num_tokens,
        decode_rate=_decode_rate(measured),
        decode_ratio=_paired(_decode_rate, measured, baseline),
        request_s=_request_s(measured),
        request_ratio=_paired(_request_s, baseline, measured),
        throughput=_throughput(measured),
        throughput_ratio=_paired(_throughput, measured, baseline),
        throughput_ratio_to_one=_divide(
            _throughput(measured), _throughput(turns[record.baseline, 1])
        ),
        first_token_p50_s=_percentile(first_tokens, 50),
        first_token_p99_s=_percentile(first_tokens, 99),
        between_tokens_p50_s=_percentile(gaps, 50),
        between_tokens_p99_s=_percentile(gaps, 99),
        tokens_a_pass=_divide(sum(s.num_tokens for s in counted), _total(counted, "target_passes")),
        forced_share=_divide(_total(samples, "forced_tokens"), num_tokens) if is_fleet else None,
        compared=len(verdicts),
        differing=[label for label, agrees in verdicts if not agrees],
        round=_round_time(samples),
    )


def _leads(record: Record, turns: _Turns) -> list[Lead]:
    def of_kind(kind: str) -> list[str]:
        return [name for name, info in record.contenders.items() if info.kind == kind]

    leads = []
    for name in of_kind("fleet")[:1]:
        ours = turns[name, 1]
        for rivals in map(of_kind, ("peer", "transformers")):
            ratios = {r: x for r in rivals if (x := _paired(_decode_rate, ours, turns[r, 1]))}
            if ratios:
                rival = min(ratios, key=ratios.__getitem__)
                times = (_paired(f, turns[rival, 1], ours) for f in (_request_s, _first_token_s))
                leads.append(Lead(name, rival, ratios[rival], *times))
    return leads


def _prefix(record: Record) -> PrefixFigures | None:
    if not (trials := record.prefix_trials):
        return None
    cold_s = median(trial.cold.first_token_s for trial in trials)
    repeated_s = median(trial.repeated.first_token_s for trial in trials)
    num_cached = min(trial.repeated.stats.get("cached_tokens", 0) for trial in trials)
    return PrefixFigures(cold_s, repeated_s, _divide(cold_s, repeated_s), num_cached)


def _decode_s(samples: list[Sample]) -> float:
    return sum(s.arrivals[-1][0] - s.first_token_s for s in samples if s.arrivals)


def _decode_rate(turns: list[Turn]) -> Figure:
    """Returns tokens a second after the first pass, whose time is mostly prefill."""
    samples = answers(turns)
    num_decoded = sum(count for sample in samples for _, count in sample.from_first_pass[1:])
    return _divide(num_decoded, _decode_s(samples))


def _request_s(turns: list[Turn]) -> Figure:
    samples = answers(turns)
    return _divide(sum(sample.seconds for sample in samples), len(samples))


def _first_token_s(turns: list[Turn]) -> Figure:
    samples = answers(turns)
    return _divide(sum(sample.first_token_s for sample in samples), len(samples))


def _throughput(turns: list[Turn]) -> Figure:
    whole = [turn for turn in turns if turn.is_whole]
    num_tokens = sum(sample.num_tokens for sample in answers(whole))
    return _divide(num_tokens, sum(turn.seconds or 0 for turn in whole))


def _paired(rate: Rate, above: list[Turn], below: list[Turn]) -> Figure:
    """Returns a ratio over the turns that both finished, so that both did the same work."""
    shared = {t.number for t in above if t.is_whole} & {t.number for t in below if t.is_whole}
    return _divide(*(rate([t for t in side if t.number in shared]) for side in (above, below)))


def _gaps(sample: Sample) -> Iterable[float]:
    for (before, _), (at, count) in pairwise(sample.from_first_pass):
        yield from [at - before] + [0.0] * (count - 1)


def _round_time(samples: list[Sample]) -> RoundTime | None:
    timed = [sample for sample in samples if sample.stats.get("timed_rounds")]
    if not (num_rounds := _total(timed, "timed_rounds")):
        return None
    whole = 1000 * _decode_s(timed) / num_rounds
    draft, verify, passes = (
        _total(timed, f"{k}_ms") / num_rounds for k in ("draft", "verify", "pass")
    )
    return RoundTime(whole, draft, passes, verify - passes, whole - draft - verify)


def _compare(
    record: Record, name: str, samples: list[Sample], references: list[Sample]
) -> list[tuple[str, bool]]:
    """Lists each answer that should equal the reference's: its label, and whether it does."""
    owed = ("all", "fleet") if _are_fleets(record, name, record.reference) else ("all",)
    by_case = {reference.case: reference for reference in references}
    return [
        (case.label, _agree(sample, by_case[sample.case], is_json=case.is_json))
        for sample in samples
        if name != record.reference
        and sample.case in by_case
        and (case := record.cases[sample.case]).same_for in owed
    ]


def _agree(one: Sample, other: Sample, *, is_json: bool) -> bool:
    if one.token_ids is not None and other.token_ids is not None:
        return one.token_ids == other.token_ids
    try:
        return one.text == other.text or (
            is_json and json.loads(one.text) == json.loads(other.text)
        )
    except (ValueError, RecursionError):
        return False


def _total(samples: list[Sample], stat: str) -> float:
    return float(sum(sample.stats.get(stat, 0) for sample in samples))


def _percentile(values: list[float], percent: int) -> Figure:
    """Returns a percentile by nearest rank, so that it is a value that occurred."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1] if values else None


def _divide(above: Figure, below: Figure) -> Figure:
    return above / below if above is not None and below else None
