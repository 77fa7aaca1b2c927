"""`specfleet simulate`, against closed forms and exact distributions."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import typer
from typer.testing import CliRunner

from specfleet.cli.simulate import simulate
from specfleet.simulate import rounds
from specfleet.simulate.exactness import check_exactness, chi_square_tail
from specfleet.simulate.options import MIN_SAMPLES
from specfleet.simulate.pair import pair_with_acceptance
from specfleet_common.errors import FatalError

RULES = ["match", "rejection"]
QUICK = "--samples 0 --rounds 20 --max-depth 2"

app = typer.Typer(add_completion=False)
app.command()(simulate)


def run(options, *more):
    result = CliRunner().invoke(app, [*QUICK.split(), *options.split(), *map(str, more)])
    if result.exception:
        raise result.exception
    return result.stdout


def report(options):
    return json.loads(run(options, "--json"))


def geometric(acceptance, depth):
    return (1 - acceptance ** (depth + 1)) / (1 - acceptance)


def is_near(row, expected):
    return abs(row["tokens_per_pass"] - expected) < 4 * row["standard_error"] < 0.3


@pytest.mark.parametrize("rule", RULES)
def test_output_has_the_targets_distribution(rule):
    check = check_exactness(rule, MIN_SAMPLES, seed=0)
    exact = {outcome.tokens: outcome.exact for outcome in check.outcomes}
    assert exact[1, 1, 0] == pytest.approx(0.3 * 0.5 * 0.2)
    assert sum(exact.values()) == pytest.approx(1)
    assert min(exact.values()) * MIN_SAMPLES == pytest.approx(5)
    assert sum(outcome.observed for outcome in check.outcomes) == pytest.approx(1)
    assert check.p_value > 0.001
    assert check.total_variation < 2 * check.noise_total_variation < check.draft_total_variation


def test_the_check_catches_a_verifier_that_sometimes_trusts_the_drafter(monkeypatch):
    verify = rounds.verify

    def lenient(claims, logits):
        (verdict,), (claim,) = verify(claims, logits), claims
        if len(claim.rows.context) % 7:
            return [verdict]
        return [verdict.then(lambda true: replace(true, path=[], bonus=claim.tree.tokens[0]))]

    monkeypatch.setattr(rounds, "verify", lenient)
    assert check_exactness("match", MIN_SAMPLES, seed=0).p_value < 1e-4


def test_p_values_agree_with_closed_forms():
    assert chi_square_tail(3.0, 2) == pytest.approx(math.exp(-1.5))
    assert chi_square_tail(4.0, 1) == pytest.approx(math.erfc(math.sqrt(2)))


@pytest.mark.parametrize("acceptance", [0.01, 0.4, 0.75, 0.99])
def test_pairs_have_the_acceptance_asked_for(acceptance):
    pair = pair_with_acceptance(acceptance, "rejection")
    overlap = torch.minimum(pair.target, pair.draft).sum(1)
    assert overlap.tolist() == pytest.approx([acceptance] * len(overlap))

    pair = pair_with_acceptance(acceptance, "match")
    p, q = pair.target[5], pair.draft[5]
    # Under one Gumbel noise, token i wins both races with 1 / sum_j max(p_j / p_i, q_j / q_i).
    wins = [1 / torch.maximum(p / p[i], q / q[i]).sum() for i in (p * q).nonzero()]
    assert float(sum(wins)) == pytest.approx(acceptance)


@pytest.mark.parametrize("rule", RULES)
def test_chains_follow_the_geometric_series(rule):
    sweep = report(f"--acceptance 0.6 --depth 3 --rounds 600 --verification {rule}")["sweep"]
    assert [row["depth"] for row in sweep] == [1, 2, 3]
    for row in sweep:
        assert row["closed_form"] == pytest.approx(geometric(0.6, row["depth"]))
        assert is_near(row, geometric(0.6, row["depth"]))


def test_a_second_draw_recovers_half_the_refusals():
    found = report(
        "--acceptance 0.6 --branching 2,2 --verification rejection --rounds 400 --max-depth 1"
    )
    assert [(row["shape"], row["nodes"]) for row in found["sweep"]] == [
        ("chain 1", 1),
        ("2", 2),
        ("2,2", 6),
    ]
    assert is_near(found["prediction"], geometric(0.8, 2))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("acceptance", "tokens"), [(0, 1), (1, 3)])
def test_useless_and_perfect_drafters(rule, acceptance, tokens):
    found = report(f"--acceptance {acceptance} --branching 8,1 --verification {rule}")
    assert found["prediction"]["tokens_per_pass"] == tokens


def test_speedup_counts_every_cost():
    found = report("--acceptance 1 --depth 3 --step-ms 5 --pass-ms 40 --row-ms 2 --network-ms 4")
    round_ms = 3 * 5 + 40 + 3 * 2 + 2 * 4
    assert found["prediction"]["round_ms"] == round_ms
    assert found["prediction"]["speedup"] == pytest.approx(4 * 44 / round_ms)
    assert found["prediction"]["tokens_per_s"] == pytest.approx(4000 / round_ms)
    assert found["plain_tokens_per_s"] == pytest.approx(1000 / 44)


def test_the_sweep_finds_the_best_depth():
    found = report("--acceptance 0.7 --step-ms 30 --row-ms 0 --max-depth 5 --rounds 500")
    best = max(range(1, 6), key=lambda depth: geometric(0.7, depth) / (100 + 30 * depth))
    assert found["best"]["depth"] == best


def test_measured_means_are_reproduced():
    accepted = 0.75 * geometric(0.8, 2) + 0.25 * geometric(0.8, 3) - 1
    found = report(
        f"--depth 2.25 --nodes 4.5 --accepted {accepted} --draft-ms 45 --verify-ms 118 "
        "--pass-ms 100 --rounds 500"
    )
    assert found["acceptance"] == pytest.approx(0.8)
    assert is_near(found["prediction"], accepted + 1)
    assert found["prediction"]["round_ms"] == pytest.approx(45 + 118)
    assert found["sweep"][0]["round_ms"] == pytest.approx(20 + 100 + 2 * 4)


def test_a_tree_measured_faster_than_a_plain_pass_makes_rows_free_not_negative():
    sweep = report("--verify-ms 95 --pass-ms 100")["sweep"]
    assert {row["verify_ms"] for row in sweep} == {95}


@pytest.mark.parametrize("rule", RULES)
def test_the_seed_decides_the_result(rule):
    first, again, other = (report(f"--verification {rule} --seed {n}") for n in (1, 1, 2))
    assert first == again
    assert first["sweep"] != other["sweep"]


def test_tables_and_plot(tmp_path):
    path = tmp_path / "plot.png"
    text = run(f"--acceptance 1 --branching 2,1 --samples {MIN_SAMPLES} --plot", path)
    assert f"Given (2,1): {3 * 100 / (2 * 10 + 100 + 4 * 3):.2f}x" in text
    assert "p-value" in text
    assert path.read_bytes().startswith(b"\x89PNG")


def test_says_when_speculation_does_not_pay():
    assert "No shape here beats plain decoding" in run("--acceptance 0")


@pytest.mark.parametrize("value", ["nan", "inf", "-1", "1e99"])
@pytest.mark.parametrize(
    "options",
    [
        "--acceptance",
        "--accepted",
        "--depth",
        "--depth 2 --nodes",
        "--step-ms",
        "--draft-ms",
        "--pass-ms",
        "--row-ms",
        "--pass-ms 9 --verify-ms",
        "--network-ms",
    ],
)
def test_bad_numbers_are_refused_by_name(options, value):
    with pytest.raises(FatalError, match=f"^{options.split()[-1]} must be from"):
        run(options, value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--depth 0", "--depth must"),
        ("--pass-ms 0", "--pass-ms must"),
        ("--depth 3 --nodes 2", "--nodes must"),
        ("--depth 3 --accepted 3.1", "--accepted must"),
        ("--rounds 1", "--rounds must"),
        ("--samples 10", "--samples must"),
        ("--max-depth 0", "--max-depth must"),
        ("--verification longest", "--verification must be match or rejection"),
        ("--branching 2,,1", "--branching must"),
        ("--branching 9", "--branching must"),
        ("--branching 8,8,8", "--branching gives 584 nodes"),
        ("--branching 2 --depth 1", "--depth or --branching"),
        ("--branching 2 --nodes 2", "--nodes or --branching"),
        ("--branching 2 --accepted 0.5", "--accepted is fitted to a chain"),
        ("--acceptance 0.5 --accepted 1", "--acceptance or --accepted"),
        ("--step-ms 1 --draft-ms 1", "--step-ms or --draft-ms"),
        ("--row-ms 1 --verify-ms 1", "--row-ms or --verify-ms"),
        ("--verify-ms 50", "needs --pass-ms"),
        ("--nodes 5", "needs the --depth"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(FatalError, match=message):
        run(options)


@pytest.mark.parametrize("name", ["absent/plot.png", "folder.png", "plot.txt"])
def test_a_bad_plot_path_is_refused_before_simulating(name, tmp_path, monkeypatch):
    (tmp_path / "folder.png").mkdir()
    monkeypatch.delattr(rounds, "verify")
    with pytest.raises(FatalError, match=r"^--plot"):
        run("--plot", tmp_path / name)


def test_missing_matplotlib_names_the_extra_and_touches_no_file(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    (tmp_path / "old.png").write_text("old")
    for name in ("old.png", "new.png"):
        with pytest.raises(FatalError, match=r"pip install '\.\[plot\]'"):
            run("--plot", tmp_path / name)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.png": "old"}


def test_every_option_has_help():
    assert {bool(option.help) for option in typer.main.get_command(app).params} == {True}


def test_importing_the_command_loads_neither_torch_nor_matplotlib():
    code = "import sys, specfleet.cli; specfleet.cli.make_app(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "specfleet.cli.simulate" in loaded
    assert not {"torch", "matplotlib"} & set(loaded)
