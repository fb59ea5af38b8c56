"""The warnings, their advice, the pick of the best step, and the charts' ticks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from h3core.evaluation.best_step import judge, pick_best_step
from h3core.evaluation.damage import Protection, damage, damage_warnings
from h3core.evaluation.history import History, by_step
from h3core.reporting.charts import BOX, chart

pytestmark = pytest.mark.quick

DEFAULT = Protection(guidance_scale=4)
PRESERVED = Protection(guidance_scale=4, preserves=True, generates_clips=True)


@pytest.mark.parametrize(
    ("metrics", "protection", "said", "unsaid"),
    [
        ({"audio_guidance_gap": 0.48}, DEFAULT, "sound responds", "guidance_loss_scale"),
        ({"guidance_gap": 0.6}, Protection(), "raise guidance_loss_scale from 1 to 4", "audio_anchor"),
        ({"guidance_gap": 0.6}, Protection(has_class_dataset=True), "from 1 to 2", "to 4"),
        ({"guidance_gap": 0.6}, PRESERVED, "lower the learning rate", "preservation"),
        ({"audio_guidance_gap": 0.6}, Protection(trains_sound=False), "audio_anchor_weight", "picture"),
        ({"guidance_gap": 2.5}, Protection(guidance_scale=4, guidance_from_base=True), "source to live", "raise"),
        ({"audio_guidance_gap": 13}, PRESERVED, "lower guidance_loss_scale from 4", "raise"),
        ({"prompt_leak": 0.8}, DEFAULT, "turn preservation on", "raise"),
        ({"prompt_leak": 0.8}, PRESERVED, "raise preservation_weight", "turn preservation on"),
        ({"prompt_leak": 0.8}, Protection(preserves=True), "preservation_latents to generated", "turn"),
        ({"prompt_leak": 0.8}, Protection(has_class_dataset=True), "class dataset's loss_weight", "preservation"),
    ],
)
def test_advice_fits_the_run(metrics, protection, said, unsaid):
    (warning,) = damage_warnings("a", 1, metrics, protection)
    assert said in warning
    assert unsaid not in warning


@given(
    st.dictionaries(st.sampled_from(["guidance_gap", "audio_guidance_gap", "prompt_leak"]), st.integers(0, 500)),
    st.sampled_from([DEFAULT, PRESERVED]),
)
def test_damage_passes_1_where_warnings_begin(percents, protection):
    metrics = {name: (value + 0.5) / 100 for name, value in percents.items()}
    assert (damage(metrics, protection) > 1) == bool(damage_warnings("a", 1, metrics, protection))


def pick(saved=range(9), **curves):
    steps = range(len(next(iter(curves.values()))))
    lines = [{"step": step} | {f"a/{name}": values[step] for name, values in curves.items()} for step in steps]
    return pick_best_step(by_step(lines), saved, {})


def test_the_pick_weighs_likeness_then_held_out_loss_then_damage():
    likeness, leak = [0.4, 0.5, 0.89, 0.9, 0.9], [0, 0.1, 0.3, 0.2, 0.25]
    assert pick(likeness=likeness, prompt_leak=leak).step == 3
    assert pick(likeness=likeness, prompt_leak=leak, held_out_video_loss=[2, 0.1, 0.5, 0.7, 0.9]).step == 2
    assert pick(likeness=likeness, prompt_leak=leak, saved=[1, 2, 4]).step == 4
    assert pick(held_out_video_loss=[2, 1, 0.5, 0.7, None]).step == 2
    assert pick(prompt_leak=[0, 0.1, 0.2, 0.9]).step == 2
    assert pick(prompt_leak=[0, 0.8, 0.9]).step == 2
    assert pick(prompt_leak=[0]) is None


def test_a_little_likeness_is_given_up_for_a_step_with_no_warning():
    leak = [0, 0.1, 0.9]
    assert pick(likeness=[0, 0.8, 1], prompt_leak=leak).step == 1
    unlearned = pick(likeness=[0, 0.5, 1], prompt_leak=leak)
    assert unlearned.step == 2
    assert "no warning" not in unlearned.rule


def test_the_rule_names_only_what_was_measured():
    assert "held-out" not in pick(likeness=[0, 1]).rule
    assert "likeness" not in pick(held_out_audio_loss=[1, 1]).rule


@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=1, max_size=500), st.integers(1, 1000))
def test_every_chart_has_distinct_ticks_and_stays_in_its_box(values, interval):
    drawn = chart("a", "", {"all": [[(index * interval, value) for index, value in enumerate(values)]]})
    for ticks in (drawn.x_ticks, drawn.y_ticks):
        assert 2 <= len({tick.label for tick in ticks}) == len(ticks) <= 8
    assert all(BOX.left <= x <= BOX.right and BOX.top <= y <= BOX.bottom for x, y in drawn.lines[0].parts[0])


def verdict(probes=None, **curves):
    steps = range(len(next(iter(curves.values()))))
    lines = [{"step": step} | {f"a/{name}": values[step] for name, values in curves.items()} for step in steps]
    return judge(History(by_step(lines), probes or {}), steps, {})


@pytest.mark.parametrize("name", ["guidance_gap", "prompt_leak", "likeness", "held_out_audio_loss", "own_score"])
def test_a_step_with_a_metric_that_is_not_finite_is_never_the_best(name):
    healthy = {"guidance_gap": [1, 1, 1], "prompt_leak": [0, 0.2, 0]}
    assert verdict(**healthy | {name: [healthy.get(name, [1])[0]] * 2 + [None]}).best.step == 1
    best, problem = verdict(**healthy | {name: [1, None, None]})
    assert best is None
    assert f"not finite ({name}" in problem


def test_a_trainers_own_metric_that_never_has_a_value_condemns_no_step():
    assert verdict(guidance_gap=[1, 1], own_score=[None, None]).best.step == 1
    assert verdict(guidance_gap=[None, None]).best is None
    assert "may be damaged" in verdict(own_score=[1, 2]).best.rule


@pytest.mark.parametrize(
    "loss", ["held_out_video_loss", "training_data_video_loss", "held_out_audio_loss", "loss_ratio"]
)
def test_steps_that_are_much_worse_than_the_base_are_not_usable(loss):
    best, problem = verdict(**{loss: [1, 3, 2.1]})
    assert best is None
    assert "3 times" in problem
    assert "learning_rate" in problem
    assert verdict(**{loss: [1, 1.5, 1.4]}, guidance_gap=[1, 0.5, 0.01]).best is None
    assert [verdict(**{loss: [1, last]}, guidance_gap=[1, 0.05]).best is None for last in (1.01, 0.5)] == [True, False]
    assert verdict(**{loss: [1, 1.5, 3]}).best.step == 1
    assert verdict(**{loss: [1, 0.9, 0.8]}, prompt_leak=[0, 2, 2]).best.step == 2  # it leaks, but it has learned


def test_steps_that_were_measured_on_other_samples_are_not_compared():
    losses, changed = [1, 0.3, 0.9, 0.7], {0: {"held_out": "a"}, 2: {"held_out": "b"}}
    assert verdict(held_out_video_loss=losses).best.step == 1
    best = verdict(changed, held_out_video_loss=losses).best
    assert best.step == 3
    assert "Only steps 2 to 3 are compared, because the held-out samples changed after step 1" in best.rule
    assert verdict(changed, held_out_video_loss=[1, 0.3, None, None]).best.step == 1
    assert verdict({0: {"training_data": "a"}, 2: {"training_data": "b"}}, held_out_video_loss=losses).best.step == 1
