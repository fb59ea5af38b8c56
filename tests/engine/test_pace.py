"""`max_train_hours`, on a clock that only the steps and the validations move."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from h3core import ConfigError, load_config, train
from h3core.engine import pace, validation
from h3core.engine.optim.optimization import Optimization
from tests.data.test_sizes import SMALL
from tests.support import read_metrics

pytestmark = pytest.mark.usefixtures("shared_cache")

MINUTE = 60


@pytest.fixture
def time(monkeypatch):
    """A step takes 5 minutes, and a validation 8."""
    time = SimpleNamespace(now=0.0)

    def taking(seconds, function):
        def slowly(*arguments, **options):
            time.now += seconds
            return function(*arguments, **options)

        return slowly

    monkeypatch.setattr(pace, "clock", lambda: time.now)
    monkeypatch.setattr(Optimization, "step", taking(5 * MINUTE, Optimization.step))
    monkeypatch.setattr(validation, "validate", taking(8 * MINUTE, validation.validate))
    return time


@pytest.fixture
def config(make_config):
    trainer = {"num_frames": 5, "guidance_loss_scale": 1, "validation_interval": 6, "validation_prompts": ["red"]}
    trainer |= {"mixed_sizes": [SMALL], "late_share": 0.2}
    return make_config(trainer, max_train_steps=100, optimizer={"learning_rate": 0.01, "lr_scheduler": "linear"})


def test_a_slow_run_ends_in_time_with_its_schedule_completed_and_stays_finished(config, time):
    late = []
    result = train(config | {"max_train_hours": 1.5}, callback=lambda _: late.append(time.now))
    assert 80 * MINUTE < time.now <= 90 * MINUTE
    assert (result.status, result.step) == ("completed", len(late))
    rates = [line["lr"] for line in read_metrics(result.output_dir)]
    assert rates == sorted(rates, reverse=True)
    assert (rates[0], rates[-1]) == pytest.approx((0.01, 0.0001))
    assert (result.output_dir / "validation" / "audio_video" / f"step-{result.step}").is_dir()
    weights = result.loras["default"].read_bytes()

    assert train(config | {"max_train_hours": 1.5}).step == result.step
    assert result.loras["default"].read_bytes() == weights
    branch = {"output_dir": result.output_dir.with_name("branch"), "resume_from_checkpoint": result.checkpoint}
    with pytest.raises(ConfigError, match="has used that up"):
        train(config | branch | {"max_train_hours": 1.5})
    spent, longer = time.now, train(config | {"max_train_hours": 2})
    assert (longer.status, longer.step > result.step) == ("completed", True)
    assert time.now - spent <= 2 * 60 * MINUTE - late[-1]


def test_a_resumed_run_has_only_the_time_that_is_left(config, time):
    config["max_train_hours"] = 1.5
    assert train(config, callback=lambda progress: progress.step == 4 and progress.save_and_stop()).status == "stopped"
    time.now += 1000 * MINUTE
    assert train(config).status == "completed"
    assert 80 * MINUTE < time.now - 1000 * MINUTE <= 90 * MINUTE


def test_a_run_that_has_time_enough_is_unchanged(config, time, tmp_path):
    config["max_train_steps"] = 4
    plain, timed = train(config), train(config | {"max_train_hours": 5, "output_dir": tmp_path / "timed"})
    torch.testing.assert_close(load_file(timed.loras["default"]), load_file(plain.loras["default"]), atol=0, rtol=0)


def test_a_slow_first_step_does_not_move_the_schedule(config, time):
    own, positions = pace.Pace(load_config(config | {"max_train_steps": 2000, "max_train_hours": 4})), []
    for step in range(1, 2001):
        with own.timing("step"):
            positions.append(own.advance(step))
            time.now += 240 if step == 1 else 3
    assert positions == list(range(1, 2001))


def test_a_limit_that_the_preparations_use_up_is_named(config, time):
    with pytest.raises(ConfigError, match=r"max_train_hours: .* no time is left to train"):
        train(config | {"max_train_hours": 0.2})
