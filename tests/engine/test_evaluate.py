"""`evaluate`, and the prompts, seeds and settings of `sample`."""

import json
from pathlib import Path

import pytest

from h3core import ConfigError, evaluate, sample, train
from h3core.cli import main
from h3core.data.scan.prompt_file import read_prompt_file
from tests.support import read_metrics

pytestmark = pytest.mark.usefixtures("shared_cache")

SMALL = {"num_frames": 5, "resolution": 32, "validation_prompts": ["red"], "validation_interval": 1}
MEASURED = SMALL | {"health_samples": 2, "health_prompts": ["circle"], "holdout_fraction": 0.3}


def results_of(path):
    return json.loads(Path(path).read_text())["results"]


def records_beside(video):
    return json.loads(Path(video).with_name("samples.json").read_text())["samples"]


@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "full"])
def test_it_measures_what_the_run_measured_at_that_step_and_leaves_the_run_alone(make_config, lora):
    options = {"lora": lora, "checkpointing_steps": 1, "optimizer": {"learning_rate": 0.003}}
    folder = train(make_config(MEASURED, **options)).output_dir
    before = {path: path.read_bytes() for path in folder.glob("validation/**/*.*")}
    results = results_of(evaluate(folder, step=[1, 2]))
    assert [result["step"] for result in results] == ([1, 2] if lora else [0, 1, 2])
    for result in results:
        measured = {f"audio_video/{name}": value for name, value in result["metrics"]["audio_video"].items()}
        assert {"step": result["step"], **measured} == pytest.approx(
            read_metrics(folder / "validation")[result["step"]]
        )
    assert results[-1]["metrics"] != results[-2]["metrics"]
    assert before == {path: path.read_bytes() for path in folder.glob("validation/**/*.*")}


def test_a_file_of_prompts_on_a_run_that_measured_nothing(make_config, clips, tmp_path, capsys):
    folder = train(make_config(SMALL | {"validation_prompts": []}, optimizer={"learning_rate": 0.05})).output_dir
    (file := tmp_path / "prompts.yaml").write_text(f"- a zorb\n- prompt: longer\n  guides: ['{clips / 'red.mp4'}']\n")
    capsys.readouterr()
    flags = ["--prompts", str(file), "--seed", "7", "--lora-scale", "0,1", "--output", str(tmp_path / "out"), "--json"]
    assert main(["evaluate", str(folder), *flags, "trainers.0.validation_num_frames=22"]) == 0
    off, on = json.loads(capsys.readouterr().out)["results"]
    assert [off, on] == results_of(tmp_path / "out" / "evaluation.json")
    assert off["metrics"]["audio_video"]["guidance_gap"] == pytest.approx(1)
    assert on["metrics"]["audio_video"]["prompt_leak"] > off["metrics"]["audio_video"]["prompt_leak"] == 0
    shown = [(own["role"], own["prompt"], own.get("seed")) for own in on["samples"]]
    assert shown == [("result", "a zorb", 7), ("source", "longer", None), ("result", "longer", 7)]
    assert all((tmp_path / "out" / own["file"]).is_file() for own in on["samples"])


def test_each_clip_records_its_prompt_seed_steps_and_loras(make_config, tmp_path, capsys):
    result = train(make_config(SMALL))
    added = result.output_dir / "loras" / "step-1" / "lora_comfyui.safetensors"
    (tmp_path / "p.txt").write_text("seed 9, guidance 2: odd\n\nblue\n")
    flags = ["--prompts", str(tmp_path / "p.txt"), "--seed", "1,2", "--inference-steps", "4", "--lora-scale", "0.5"]
    capsys.readouterr()
    assert main(["sample", str(result.output_dir), *flags, "--lora", str(added), "--lora-scale", "2"]) == 0
    records = records_beside(capsys.readouterr().out.splitlines()[0])
    expected = [(prompt, seed, 4) for prompt in ("seed 9, guidance 2: odd", "blue") for seed in (1, 2)]
    assert [(own["prompt"], own["seed"], own["num_inference_steps"]) for own in records] == expected
    loras = [(lora["path"], lora["scale"]) for lora in records[0]["loras"]]
    assert loras == [(str(result.loras["default"]), 0.5), (str(added), 2)]
    validated = [records_beside(result.output_dir / f"validation/audio_video/step-{n}/x")[0]["loras"] for n in (0, 1)]
    assert [[Path(lora["path"]).is_file() for lora in loras] for loras in validated] == [[], [True]]


def test_a_setting_of_sample_has_an_effect_or_is_refused(make_config, tmp_path, caplog):
    config, trained_with = make_config(SMALL | {"validation_resolution": 32}), ["lora.rank=2", "max_train_steps=1"]
    sample(config, trained_with, step=0)
    assert "no effect on the samples: max_train_steps, lora.rank" in caplog.text
    folder = train(config, trained_with).output_dir
    assert sample(config, [*trained_with, "report_to=[]", "memory.keep=all"])
    assert sample(folder, ["trainers.0.health.samples=1"])[-1].name == "evaluation.json"
    for change in ("lora.rank=8", "seed=3", "optimizer.learning_rate=1", "trainers.0.resolution=64"):
        with pytest.raises(ConfigError, match="has no effect") as caught:
            sample(folder, [change])
        assert caught.value.key == change.partition("=")[0]
    with pytest.raises(ConfigError, match="--step 0"):
        sample(folder, ["trainers.0.attn_config.adapters=[]"])
    with pytest.raises(ConfigError, match="use --output"):
        sample(folder, [f"output_dir={tmp_path / 'out'}"])
    assert results_of(evaluate(folder, ["trainers.0.health_samples=0"]))[0]["usable"] is None
    with pytest.raises(ConfigError, match="would be replaced"):
        sample(folder, ["trainers.0.validation_prompts=[blue]"], prompts=["red"])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--prompt prompts.txt", "use --prompts prompts.txt"),
        ("--prompt lists/Mine.YAML", "use --prompts"),
        ("--prompts red", "use --prompt"),
        ("--lora-qkv stacked", "without --lora"),
        ("--inference-steps 1", "at least 2"),
        ("--seed 1 trainers.0.validation.seeds=[2]", "also set by a flag"),
        ("--passes 3 trainers.*.validation_num_inference_steps=9", "also set by a flag"),
    ],
)
def test_arguments_that_would_mislead_are_refused(tmp_path, capsys, arguments, words):
    assert main(["sample", str(tmp_path), *arguments.split()]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no prompt"),
        ("a red circle\nblue\n", "has no list"),
        ("- red\n- prompt: a\n  frist_frame: b.png\n", "prompt 2: frist_frame: unknown key"),
        ("- red\n- She says: hello\n", "prompt 2: "),
        ("- [\n", "not valid YAML"),
        ("- a\n" * 10_001, "the limit is 10,000"),
    ],
    ids=range(6),
)
def test_a_bad_file_of_prompts_is_named(tmp_path, text, words):
    (file := tmp_path / "p.yaml").write_text(text)
    with pytest.raises(ConfigError, match=rf"p\.yaml.*{words}"):
        read_prompt_file(file)


@pytest.mark.quick
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_of_prompts_as_windows_saves_it(tmp_path, encoding):
    for name, text in (("p.yaml", "validation_prompts:\r\n- Søren\r\n- 猫 ${x}\r\n"), ("p.TXT", "Søren\r\n猫 ${x}")):
        (tmp_path / name).write_bytes(text.encode(encoding))
        assert read_prompt_file(tmp_path / name) == ["Søren", "猫 ${x}"]
