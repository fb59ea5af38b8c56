"""The benchmark beside other trainers, tiny and without them."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.peers import baseline, entries, race
from benchmarks.peers.__main__ import main
from benchmarks.step import CPU_MODEL, JOBS

TINY = CPU_MODEL | {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 1, "ffn_dim": 48, "text_dim": 16}


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setitem(JOBS, "cpu", JOBS["cpu"]._replace(model=TINY, clip=(5, 32, 64), text_rows=3))
    monkeypatch.setattr(race, "own_process", lambda: ThreadPoolExecutor(1))  # a process would import everything again
    monkeypatch.setattr(entries.Peer, "installed_version", lambda _: None)

    def run(*names):
        monkeypatch.setattr(sys, "argv", ["peers", "--device", "cpu", "--rounds", "1", "--only", *names])
        main()

    return run


def test_our_step_has_stocks_gradients_and_a_missing_peer_is_named(run, capsys):
    run("attention", "simpletuner")
    printed = capsys.readouterr().out
    assert "SimpleTuner is not installed, and is left out. Run `pip install --no-deps" in printed
    _, stock, ours = (line.strip("| ").split(" | ") for line in printed.splitlines() if line.startswith("| "))
    assert (stock[0], ours[0]) == ("stock diffusers", "h3core, `keep: attention`")
    assert float(ours[3]) < float(stock[3]) == 1  # FLOPs
    assert float(ours[-1]) < 1e-5


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_one_wrong_gradient_fails_the_benchmark(run, monkeypatch, factor):
    def build(inputs, folder):
        contender = baseline.build(inputs, folder)
        contender.model.transformer_blocks[1].attn.to_out[0].lora_A.default.weight.register_hook(lambda g: g * factor)
        return contender

    monkeypatch.setitem(entries.ENTRIES, "wrong", entries.Entry("a wrong trainer", build))
    with pytest.raises(SystemExit, match=r"^a wrong trainer: the gradient is (0\.001|nan) from stock's"):
        run("wrong")
