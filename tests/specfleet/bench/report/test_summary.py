"""The figures, from records whose right answers are worked out here."""

import pytest

from specfleet.bench.record import Case, ContenderInfo, PrefixTrial, Record, Sample, Turn
from specfleet.bench.report.plot import write_plot
from specfleet.bench.report.summary import summarise
from specfleet.bench.report.tables import print_report

KINDS = {"auto": "fleet", "plain": "fleet", "slow": "peer", "quick": "peer"}


def sample(*arrivals, **fields):
    return Sample(arrivals=list(arrivals), seconds=arrivals[-1][0] if arrivals else 0, **fields)


def turn(name, *samples, number=0, concurrency=1, seconds=10):
    return Turn(
        contender=name, concurrency=concurrency, number=number, seconds=seconds, samples=samples
    )


def record(*turns, is_json=False, same_for="all", **fields):
    return Record(
        workload="w",
        baseline="plain",
        is_complete=True,
        contenders={name: ContenderInfo(kind=kind) for name, kind in KINDS.items()},
        cases=[Case(label="only", is_json=is_json, same_for=same_for)],
        turns=turns,
        **fields,
    )


def rows(*turns, **fields):
    return {(r.contender, r.concurrency): r for r in summarise(record(*turns, **fields)).rows}


def test_the_decode_rate_leaves_out_the_first_pass_and_the_opening_before_it():
    stats = {"opening_tokens": 5, "forced_tokens": 6, "target_passes": 3}
    answer = sample((0.1, 3), (0.2, 2), (4, 7), (5, 4), (8, 8), stats=stats)
    row = rows(turn("auto", answer))["auto", 1]
    assert (row.decode_rate, row.first_token_p50_s, row.request_s) == (12 / 4, 4, 8)
    assert (row.tokens_a_pass, row.forced_share, row.throughput) == (8, 6 / 24, 2.4)
    assert (row.between_tokens_p50_s, row.between_tokens_p99_s) == (0, 3)


def test_an_answer_of_one_pass_has_no_decode_rate():
    row = rows(turn("auto", sample((2, 3))), turn("plain", sample((2, 1), (3, 1))))["auto", 1]
    assert (row.decode_rate, row.decode_ratio, row.between_tokens_p50_s) == (None, None, None)


def test_ratios_use_only_the_turns_that_both_finished():
    found = rows(
        turn("plain", sample((1, 1), (5, 4))),
        turn("quick", sample((1, 1), (2, 4)), seconds=5),
        turn("plain", sample((1, 1), (101, 4)), number=1),
        turn("quick", Sample(error="gone"), number=1),
        turn("plain", sample((1, 1), (2, 50)), number=2, seconds=None),
        turn("quick", sample((1, 1), (9, 4)), number=2),
    )["quick", 1]
    assert (found.decode_ratio, found.request_ratio, found.throughput_ratio) == (4, 2.5, 2)
    assert (found.requests, found.failed) == (2, 1)


def test_throughput_is_set_against_the_baseline_at_the_same_concurrency_and_at_one():
    answers = [sample((1, 10))] * 4
    found = rows(
        turn("plain", answers[0]),
        turn("plain", *answers, concurrency=4, seconds=20),
        turn("auto", *answers, concurrency=4, seconds=8),
    )["auto", 4]
    assert (found.throughput, found.throughput_ratio, found.throughput_ratio_to_one) == (5, 2.5, 5)


def test_percentiles_are_values_that_occurred():
    answers = [sample((seconds, 1)) for seconds in range(200, 0, -1)]
    row = rows(turn("plain", *answers))["plain", 1]
    assert (row.first_token_p50_s, row.first_token_p99_s) == (100, 198)


def test_the_parts_of_a_round_add_up_to_it(capsys):
    stats = {"timed_rounds": 10, "draft_ms": 300, "verify_ms": 650, "pass_ms": 600}
    run = record(turn("auto", sample((2, 1), (3, 30), stats=stats)))
    print_report(run, summarise(run))
    titles, _, values = capsys.readouterr().out.split("A round, ms")[1].strip().splitlines()
    assert titles.split()[1:] == ["whole", "draft", "pass", "queue", "orchestrator"]
    assert values.split()[1:] == ["100.0", "30.0", "60.0", "5.0", "5.0"]


def test_the_lead_is_over_the_fastest_peer():
    ends = {"auto": 2, "slow": 9, "quick": 4}
    turns = [turn(name, sample((1, 1), (end, 6))) for name, end in ends.items()]
    (lead,) = summarise(record(*turns)).leads
    assert (lead.rival, lead.decode_ratio, lead.request_ratio) == ("quick", 3, 2)


def test_the_prefix_figures_are_medians_and_can_be_drawn_alone(tmp_path):
    trials = [
        PrefixTrial(cold=sample((cold, 1)), repeated=sample((2, 1), stats={"cached_tokens": 96}))
        for cold in (50, 10, 12)
    ]
    prefix = summarise(record(prefix_trials=trials)).prefix
    assert (prefix.cold_s, prefix.ratio, prefix.cached_tokens) == (12, 6, 96)
    write_plot([("prefix", record(prefix_trials=trials))], tmp_path / "prefix.svg")
    assert "12.00" in (tmp_path / "prefix.svg").read_text()


@pytest.mark.parametrize(
    ("name", "answer", "case", "compared", "num_differing"),
    [
        ("auto", {"text": '{"a": 1}', "token_ids": [1, 2]}, {}, 1, 0),
        ("auto", {"text": '{"a": 1}', "token_ids": [3]}, {"is_json": True}, 1, 1),
        ("auto", {"token_ids": [3]}, {"same_for": "fleet"}, 1, 1),
        ("auto", {"token_ids": [3]}, {"same_for": "nobody"}, 0, 0),
        ("slow", {"text": '{"a": 1}'}, {}, 1, 0),
        ("slow", {"text": '{\n"a":1}'}, {}, 1, 1),
        ("slow", {"text": '{\n"a":1}'}, {"is_json": True}, 1, 0),
        ("slow", {"text": '{"a": 2}'}, {"is_json": True}, 1, 1),
        ("slow", {"text": '{"a": '}, {"is_json": True}, 1, 1),
        ("slow", {"text": "sampled"}, {"same_for": "fleet"}, 0, 0),
    ],
)
def test_agreement_and_whose_difference_fails_a_run(name, answer, case, compared, num_differing):
    reference = sample((1, 2), text='{"a": 1}', token_ids=[1, 2])
    run = record(turn("plain", reference), turn(name, sample((1, 2), **answer)), **case)
    summary = summarise(run)
    (row,) = [row for row in summary.rows if row.contender == name]
    assert (row.compared, row.differing) == (compared, ["only"] * num_differing)
    assert len(summary.problems) == (num_differing if name == "auto" else 0)


@pytest.mark.parametrize(
    ("target", "fails"),
    [
        ({"dtype": "float32"}, True),
        ({"dtype": "bfloat16"}, False),
        ({"dtype": "bfloat16", "tuning": {"same_bits": False}}, False),
        ({"dtype": "bfloat16", "tuning": {"same_bits": True}}, True),
    ],
)
def test_only_in_16_bits_without_the_same_bits_may_the_fleets_modes_differ(target, fails):
    plain, auto = (sample((1, 1), token_ids=[token]) for token in (1, 2))
    run = record(turn("plain", plain), turn("auto", auto))
    members = [{"role": "target"} | target, {"role": "draft", "dtype": "float16"}]
    run.contenders["plain"].settings["members"] = members
    found = summarise(run).problems, summarise(run).cautions
    assert [sum("auto differs" in line for line in lines) for lines in found] == [fails, not fails]


def test_a_peer_that_had_an_easier_prompt_is_pointed_out():
    easier = sample((1, 1), prompt_tokens=20, stats={"cached_tokens": 8})
    run = record(turn("plain", sample((1, 1), prompt_tokens=30)), turn("slow", easier))
    assert summarise(run).cautions == [
        "slow found part of 1 prompts in a cache",
        "slow read 1 prompts of another length than plain",
    ]
