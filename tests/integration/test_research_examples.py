"""The methods in examples/research, on the miniature. benchmarks/examples.py scores their samples."""

import ast
import importlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from examples.research import draw_data
from h3core import Clip, ProcessorError, TrainingError, load_config, sample, train
from h3core.device import peak_of_tensors
from h3core.engine.planning.jobs import plan_from_samples
from h3core.engine.stages.blueprint import make_blueprint
from h3core.engine.stages.data import encode_data, scan_data
from h3core.engine.validation import evaluating
from h3core.mini import scorer
from h3core.trainers import SharedModules
from tests.support import ROOT, assemble, read_metrics

pytestmark = pytest.mark.usefixtures("shared_cache")

FOLDER = ROOT / "examples" / "research"
EXAMPLES = ["dpo", "slider", "distillation", "fatezero", "nft", "controlnet"]
PUBLIC = {"h3core"} | {
    f"h3core.{name}" for name in ("trainers", "custom_modules", "flow", "packing", "sampling", "mini")
}
NO_SAMPLES = "trainers.0.validation_prompts=[]"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("research")
    draw_data.draw_pairs(folder / "pairs", 1)
    draw_data.draw_scenes(folder / "scenes", 1)
    draw_data.draw_paths(folder / "paths", 2)
    draw_data.write_prompts(folder / "prompts.txt")
    return folder


@pytest.fixture(autouse=True)
def in_project(project, monkeypatch):
    monkeypatch.chdir(project)


def config_of(name, output_dir, *overrides):
    common = [f"output_dir={output_dir}", "max_train_steps=4", "report_to=[]"]
    if name == "distillation":
        common += ["trainers.0.steps=2", "trainers.1.steps=2"]
    if name == "nft":
        common += ["trainers.0.steps=2", "trainers.0.group=2"]
    if name == "controlnet":
        common += ["trainers.0.validation_held_out=0", "optimizer.lr_warmup_steps=0"]
    return load_config(FOLDER / f"{name}.yaml", [*common, *overrides])


@pytest.fixture(scope="module")
def trained(project):
    """Each example's first four steps, run once."""
    results = {}

    def get(name):
        if name not in results:
            results[name] = train(config_of(name, project / name, NO_SAMPLES))
        return results[name]

    return get


@pytest.mark.parametrize("name", [*EXAMPLES, "draw_data"])
def test_only_public_names_are_used(name):
    for node in ast.walk(ast.parse((FOLDER / f"{name}.py").read_text())):
        assert not isinstance(node, ast.Global)
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_") or node.attr in ("__init__", "_replace")  # a NamedTuple's
        elif isinstance(node, ast.Import):
            assert not any(alias.name.startswith("h3core") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("h3core"):
            assert node.module in PUBLIC
            assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)


def clip_without_vaes(_, latents):
    return Clip((latents.video[:3].movedim(0, -1) * 40 + 128).clamp(0, 255).byte().repeat(1, 2, 2, 1).numpy())


def test_a_step_that_decodes_gets_its_rewards_and_room_for_the_vaes(tmp_path):
    config = config_of("nft", tmp_path / "run", NO_SAMPLES, "max_train_steps=1")
    assert plan_from_samples(encode_data(scan_data(make_blueprint(config)))).demand.between_steps > 9 * 2**20
    (line,) = read_metrics(train(config).output_dir)
    assert line["DiffusionNFT/reward"] < 0 < line["grad_norm"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="measures a run on the CPU")
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_planned_peak_and_an_exact_resume(name, trained, tmp_path, monkeypatch):
    if name == "nft":  # this measures the training. The planner only estimates the VAEs, and not within 15%
        monkeypatch.setattr(SharedModules, "decode", clip_without_vaes)
    whole, config = trained(name), config_of(name, tmp_path / "run", NO_SAMPLES)
    plan = plan_from_samples(encode_data(scan_data(make_blueprint(config))))

    def stop(progress):
        if progress.step == 2:
            progress.save_and_stop()

    with peak_of_tensors(torch.device("cpu")) as peak:
        assert train(config, callback=stop).step == 2
    planned = plan.to_dict()["device_gib"] * 2**30
    assert planned == pytest.approx(peak[0], rel=0.15)

    resumed = train(config)
    expected = load_file(whole.loras["default"])
    assert all(weight.any() for weight in expected.values())
    torch.testing.assert_close(load_file(resumed.loras["default"]), expected, rtol=0, atol=0)
    losses = [[line["loss"] for line in read_metrics(result.output_dir)] for result in (whole, resumed)]
    assert losses[0] == losses[1]


def test_dpo_comes_to_fit_the_red_clip_better(trained, project):
    folder = trained("dpo").output_dir
    (trainer,) = assemble(config_of("dpo", folder, NO_SAMPLES), export=folder).trainers
    other, red = trainer.load_dataset()[0], trainer.load_dataset()[1]
    assert "red" in red.file
    with evaluating(trainer), torch.no_grad():
        gap = trainer.flow_error(other) - trainer.flow_error(red)
        with trainer.frozen_base():
            assert gap > trainer.flow_error(other) - trainer.flow_error(red)


def test_dpo_names_a_pair_without_a_preference(tmp_path):
    draw_data.draw_pairs(tmp_path / "tied", 1)
    manifest = tmp_path / "tied" / "metadata.csv"
    manifest.write_text(manifest.read_text().replace(",5", ",1"))
    with pytest.raises(TrainingError, match=r"00-red\.mp4 have the same rating"):
        train(config_of("dpo", tmp_path / "run", NO_SAMPLES, f"trainers.0.dataset_name={manifest.parent}"))


def clips_in(files):
    return [scorer.load_clip(file) for file in files if Path(file).suffix == ".mp4"]


def test_the_slider_moves_the_colour_both_ways(trained):
    config = config_of("slider", trained("slider").output_dir, "trainers.0.validation_num_inference_steps=3")
    less, base, more = (clip.frames[..., 0].mean() - clip.frames[..., 2].mean() for clip in clips_in(sample(config)))
    assert less < base < more


def test_student_and_critic_take_turns_and_only_the_student_is_exported(trained):
    result = trained("distillation")
    turns = [{key.partition("/")[0] for key in line if "/" in key} for line in read_metrics(result.output_dir)]
    assert [("Critic" in turn, "Student" in turn) for turn in turns] == [(True, False), (False, True)] * 2
    assert list(result.loras) == ["default"]


def test_the_side_modules_gradients_are_the_same_under_every_keep_and_the_card_names_it(trained):
    folder = trained("controlnet").output_dir
    (trainer,) = assemble(config_of("controlnet", folder), export=folder).trainers
    trainer.transformer.set_attn_config(trainer.active_in["training"])
    weights = [w for module in (trainer, trainer.transformer) for w in module.parameters() if w.requires_grad]
    first, second, gradients = trainer.load_dataset()[0], trainer.load_dataset(held_out=True)[0], []
    for keep in ("all", "attention", "inputs"):
        trainer.transformer.set_keep(keep)
        loss = sum(trainer.forward_step(each, trainer.shared_modules) for each in (first, second))
        gradients.append(torch.autograd.grad(loss, weights))
    assert all(gradient.any() for gradient in gradients[0])
    for other in gradients[1:]:
        torch.testing.assert_close(other, gradients[0])
    assert '"trainers.ControlNet.writers.*.weight"' in (folder / "README.md").read_text()


def edit(folder, prompts, *overrides):
    config = config_of("fatezero", folder, "trainers.0.validation_num_inference_steps=3", *overrides)
    return [clip.frames / 255 for clip in clips_in(sample(config, prompts=prompts, step=0))]


def test_maps_change_an_edit_and_reach_no_later_prompt(tmp_path):
    prompt = "a blue triangle bounces vertically with a low tone"
    prompts = [{"prompt": prompt, "edit": "scenes/00.mp4", "strength": 1, "inversion_passes": 1}, prompt]
    share = "trainers.0.validation_attn_config.attention.share"
    _, held, later = edit(tmp_path, prompts, f"{share}=1")
    _, free, alone = edit(tmp_path, prompts, f"{share}=0")
    assert abs(held - free).max() > 0.1
    assert (later == alone).all()


def test_maps_are_refused_for_a_prompt_of_another_length(tmp_path):
    with pytest.raises(ProcessorError, match="as many tokens"):
        edit(tmp_path, [{"prompt": "a blue square", "edit": "scenes/00.mp4", "strength": 1, "inversion_passes": 1}])
