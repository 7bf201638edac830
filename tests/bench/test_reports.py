"""The benchmark's arithmetic and its check of outputs."""

import argparse
import json
import math

import pytest
import torch

from bench import cases, epilogues, experts, report, results, steps, timing, vllm_peers, whole_calls
from tests.support import ROOT
from tools import compiles, loops, sass


@pytest.mark.parametrize("fault", [math.nan, 100.0])
def test_one_bad_output_among_many_shows(fault):
    expected = torch.ones(4, 8)
    outputs = [expected.clone() for _ in range(5)]
    assert timing.relative_error(outputs, expected) == 0
    outputs[3][2, 1] = fault
    assert not timing.relative_error(outputs, expected) < timing.CONTRACT_ERROR


def test_one_row_that_is_off_shows_among_thousands():
    expected = torch.ones(4096, 8)
    expected[5] = 0
    y = expected.clone()
    y[7] *= 1.25
    assert timing.relative_error([expected], expected) == 0
    assert timing.relative_error([y], expected) == pytest.approx(0.25)


def test_a_peers_schedule_counts_only_if_its_result_is_right():
    trials = {None: timing.Timing(9, 0), "wrong": timing.Timing(1, math.nan), "best": timing.Timing(8, 0.01)}
    assert timing.fastest(trials, allowed_error=0.1) == "best"
    assert timing.fastest({"wrong": trials["wrong"]}, allowed_error=0.1) is None


def test_another_vllm_is_refused_by_version(tmp_path, monkeypatch):
    (tmp_path / "vllm-0.9.0.dist-info").mkdir()
    (tmp_path / "vllm-0.9.0.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0.9.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match=r"needs vLLM 0\.26\.0, not 0\.9\.0"):
        vllm_peers.machete_schedules(cases.CASES["int4"])


def test_a_band_is_the_geometric_mean_against_each_cells_best_peer(tmp_path):
    times = {
        1: {"cute": 5, "humming": 40, "tinygemm": 20, "cublas": 1},
        16: {"cute": 10, "humming": 10},
        4096: {"cute": 100, "humming": 200, "cublas": 120},
    }
    place = {"case": "int4", "n": 4096, "k": 4096}
    rows = [place | {"m": m, "contender": name, "us": us} for m in times for name, us in times[m].items()]
    rows = [row | {"us_apart": row["us"] + 10} if row["m"] == 1 else row for row in rows]
    rows.append(place | {"m": 1, "contender": "gemlite", "us": 1, "failed": "wrong result"})
    (tmp_path / "run.json").write_text(
        json.dumps({"command": "matmul", "card": "A card", "versions": {}, "rows": rows})
    )
    recorded = ["peer,format,M,N,K,us", "cublas,bf16,4096,4096,4096,60", "machete,int4g128_a16,4096,4096,4096,45"]
    (tmp_path / "recorded.csv").write_text("\n".join([*recorded, "humming,int4g128_a16,4096,4096,4096,1"]))
    results.write(tmp_path / "run.json", tmp_path / "recorded.csv")
    text = (tmp_path / "run.md").read_text()
    assert "| `int4` | cute | best peer | 2.00 |  | 0.90 | 1.53 | 0.90 | 2.00 |" in text and "| 1.00 (tie) |" in text
    assert "90.0 machete* | **0.90**" in text and "gemlite, `int4` 4096x4096: wrong result" in text
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_passes_give_their_median_and_one_failure_leaves_the_time_out():
    cell = {"case": "int4", "n": 8, "k": 8, "m": 1}
    rows = [cell | {"contender": name, "us": us} for us in (90, 10, 11) for name in ("cute", "humming")]
    rows[1] |= {"failed": "wrong result"}
    times, failures = report.medians(rows)
    assert list(times.values()) == [{"cute": 11}] and failures == ["- humming, `int4` 8x8: wrong result"]


def test_experts_are_compared_by_their_planned_kernel_against_the_better_humming():
    times = [(1, "cute", 10), (1, "humming", 40), (1, "humming_pdl", 50), (16, "cute", 20), (16, "humming_pdl", 20)]
    place = {"layer": "qwen3", "case": "int4"}
    rows = [place | {"tokens": tokens, "contender": name, "us": us} for tokens, name, us in times]
    rows += [rows[0] | {"us": 1, "forced": True}, rows[1] | {"us": 1, "failed": "wrong result"}]
    assert "| qwen3 | `int4` | 2.00 |  |" in experts.summary(rows)


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/results/*.json")), ids=lambda path: path.stem)
def test_a_published_page_is_that_of_its_raw_results(path):
    run = json.loads(path.read_text())
    recorded = path.with_name("recorded.csv") if "--recorded" in run["command"] else None
    assert results.page(run, recorded) == path.with_suffix(".md").read_text()


def test_a_wrong_result_gets_no_figure():
    cell, wrong = {"n": 4096, "k": 4096, "m": 1}, {"failed": "wrong result"}
    rows = [cell | {"use": "plain", "us": 4.0}, cell | {"use": "residual", "us": 5.0}]
    assert "| residual, 4096x4096 | 1.250 |  |" in epilogues.summary(rows)
    assert "1.250" not in epilogues.summary([rows[0], rows[1] | wrong])
    rows = [cell | {"format": "fp8", "act": act, "us": us} for act, us in (("none", 4.0), ("fp8", 5.0))]
    assert "| fp8 x fp8, 4096x4096 | 5.0 / 4.0 |" in whole_calls.summary(rows)
    assert "| wrong / 4.0 |" in whole_calls.summary([rows[0], rows[1] | wrong])
    assert report.plain_table([{"m": 1, "us": 4.0}, {"m": 2, "us": 5.0} | wrong]).endswith("--- |\n| 1 | 4 |")


def test_a_loop_is_counted_without_its_barriers_retries():
    lines = [
        ("IMAD", None), ("LDS.128", None), ("LDSM.16.M88.4", None), ("LDS.U8", None), ("OMMA.SF", None), ("BRA", 8),
        ("NANOSLEEP", None), ("SYNCS.PHASECHK", None), ("OMMA.SF", None), ("BRA", 1), ("STG", None), ("BRA", 0),
    ]  # fmt: skip
    code = [sass.Instruction("@P0", name, "", () if target is None else (target,)) for name, target in lines]
    assert loops.per_mma(code) == (7 / 2, (512 + 512 + 32) / 2)


def test_steps_are_timed_on_both_sides_and_listed_from_the_largest():
    tokens = [cell.m for cell in steps.edges("int4", 4096, 14336, 1024)]
    assert {16, 17, 128, 129, 1024, 1025} <= set(tokens) and 1020 not in tokens
    times = {16: 10, 17: 11, 128: 20, 129: 25, 500: 90}
    rows = [{"case": "int4", "n": 8, "k": 8, "m": m, "us": us} for m, us in times.items()]
    assert "| 2 | +25% after 128 (20.0 to 25.0), +10% after 16 (10.0 to 11.0) |" in steps.summary(rows)


@pytest.mark.cute_binary
def test_each_kernel_is_timed_once_however_many_products_use_it():
    arguments = argparse.Namespace(m=[1, 2, 4096], shape=[(4096, 4096)], arch="sm_120")
    found = compiles.kernels("nvfp4-sparse*nvfp4", arguments)
    assert [plan.kernel for _, plan in found] == ["blockscaled"] * 2
