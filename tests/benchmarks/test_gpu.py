"""The GPU benchmark, small and on the CPU."""

import json
import math
import pkgutil
import time

import pytest

from benchmarks.gpu.__main__ import list_cases
from benchmarks.gpu.runner import Case, run_case, run_cases
from benchmarks.gpu.sizes import SMALL

FAILURES = "tests.benchmarks.failures"


@pytest.fixture
def measure(tmp_path):
    def run(name, *overrides, faster=False):
        (case,), result = (case for case in list_cases(SMALL, list(overrides), faster) if case.name == name), {}
        pkgutil.resolve_name(case.measure)(result.update, tmp_path, *case.arguments)
        return json.loads(json.dumps(result))

    return run


def test_training_runs_the_baselines_job_and_stores_no_weights(measure, tmp_path):
    ours = measure("train-14", "memory.stream_blocks=true", "memory.offload_activations=true")
    assert (ours["settings"]["streamed_blocks"], ours["settings"]["offloaded_blocks"]) == (4, 4)
    assert 0 < ours["planned_gib"] < ours["budget_gib"] == 14
    assert 0 < ours["grad_norm"] < math.inf
    assert list(tmp_path.rglob("*.safetensors")) == []
    for result in (ours, measure("stock"), measure("stock-shared-weights")):
        assert (result["rows"], result["steps"]) == (256 + 2 * 37 + 7 * 4, 2)
        assert min(result["step_s"], result["allocated_gib"], result["reserved_gib"]) > 0


def test_the_faster_settings_reach_the_run(measure):
    result = measure("int8", faster=True)
    assert (result["settings"]["quantize"], result["settings"]["int8_products"]) == ("int8_convrot", "all")
    assert 0 < result["grad_norm"] < math.inf


def test_gradients_are_compared_with_stock(measure):
    result = measure("gradients")
    assert 0 < result["ours_against_stock"] < 2**-8  # folded AdaLN is within bf16's rounding
    assert result["stock_against_float32"] < result["ours_against_float32"] + 2**-8


def test_results_are_written_as_they_come_and_outlast_failures(tmp_path):
    output = tmp_path / "results.jsonl"
    cases = [
        Case("large", f"{FAILURES}:runs_out"),
        Case("killed", f"{FAILURES}:dies"),
        Case("not needed", f"{FAILURES}:dies", instead_of="killed"),
        Case("smaller", f"{FAILURES}:counts_results", (output,), instead_of="large"),
    ]
    results = run_cases(cases, output, deadline=time.monotonic() + 300)
    assert [json.loads(line) for line in output.read_text().splitlines()] == results
    assert [result["status"] for result in results] == ["out of memory", "died", "done"]
    assert (results[0]["steps"], results[1]["exit_code"], results[2]["written_before"]) == (1, 9, 2)


def test_a_case_is_stopped_at_its_deadline():
    assert run_case(Case("stuck", f"{FAILURES}:hangs"), seconds=0.2)["status"] == "out of time"
