"""`extends`, several files, sections, overrides by name, interpolation and OmegaConf's containers."""

import dataclasses
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from h3core import ConfigError, load_config, sample, train
from h3core.cli.init import recipes
from h3core.cli.main import parse_arguments
from h3core.config.recipe import Recipe
from h3core.config.schema import setting, to_plain
from h3core.config.text import to_yaml
from h3core.engine.config import given_values
from h3core.trainers import AudioVideoTrainer
from tests.integration.test_docs import snippets

RUN = {"pretrained_model_name_or_path": "mini", "output_dir": "out"}
TRAINER = {"trainer_name": "audio_video", "dataset_name": "clips"}
TWO = RUN | {"trainers": [TRAINER | {"name": "speech"}, TRAINER | {"name": "photos", "num_frames": 1}]}


def one(**keys):
    return RUN | {"trainers": [TRAINER | keys]}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, values):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(to_yaml(values), encoding="utf-8")
        return name

    return write


def test_extends_starts_from_the_naming_file_and_other_paths_from_the_working_folder(write, tmp_path):
    write("shared/base.yaml", one(validation_seeds=[1, 2]) | {"lora": {"rank": 4, "alpha": 8}})
    write("shared/small.yaml", {"extends": "base.yaml", "lora": {"rank": 2}})
    child = {"extends": "../shared/small.yaml", "trainers": [{"validation_seeds": [3]}]}
    config = load_config(write("runs/a.yaml", child))
    assert (config.lora.rank, config.lora.alpha, config.trainers[0].validation_seeds) == (2, 8, [3])
    assert config.trainers[0].dataset_name == str(tmp_path / "clips")


def test_a_file_that_two_others_extend_does_not_undo_the_first_ones_changes(write):
    write("base.yaml", one() | {"seed": 1, "max_train_steps": 1})
    write("a.yaml", {"extends": "base.yaml", "seed": 2})
    write("b.yaml", {"extends": "base.yaml", "max_train_steps": 3})
    flags = parse_arguments(["train", "--config", "a.yaml", "--config", "b.yaml"]).config
    for source in ({"extends": ["a.yaml", "b.yaml"]}, flags):
        assert (load_config(source).seed, load_config(source).max_train_steps) == (2, 3)


@pytest.mark.parametrize(
    ("extends", "message"),
    [
        ("b.yaml", "cycle: a.yaml extends b.yaml extends a.yaml"),
        ("charcter_24gb", "a.yaml names 'charcter_24gb'.*Did you mean 'character_24gb'"),
        ({"a": 1}, "expected a file or a recipe's name in a.yaml"),
        ("0.yaml", "over 100 files"),
    ],
)
def test_what_cannot_be_extended_is_named(write, extends, message):
    write("b.yaml", {"extends": "./a.yaml"})
    for number in range(101):
        write(f"{number}.yaml", {"extends": f"{number + 1}.yaml"})
    with pytest.raises(ConfigError, match=message):
        load_config(write("a.yaml", {"extends": extends}))


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([{"name": "photos", "num_frames": 5}], {"speech": 124, "photos": 5}),
        ([{"num_frames": 5}], {"speech": 5, "photos": 1}),
        ([{}, {"num_frames": 5}], {"speech": 124, "photos": 5}),
        ([TRAINER | {"name": "more", "num_frames": 5}], {"speech": 124, "photos": 1, "more": 5}),
    ],
)
def test_trainers_merge_by_name_or_else_by_position(entries, expected):
    config = load_config([TWO, {"trainers": entries}])
    assert {trainer.name: trainer.num_frames for trainer in config.trainers} == expected


def test_two_entries_for_one_trainer_are_refused():
    with pytest.raises(ConfigError, match="two entries for the trainer 'photos'"):
        load_config([TWO, {"trainers": [{"name": "photos"}, {"num_frames": 5}]}])


def test_a_processor_of_another_type_does_not_inherit_options():
    base = one(attn_config={"mlp": {"type": "chunked", "chunk_size": 64}, "attention": "frames"})
    (trainer,) = load_config([base, {"trainers": [{"attn_config": {"mlp": {"type": "plain"}}}]}]).trainers
    assert (trainer.attn_config.mlp.to_plain(), trainer.attn_config.attention.type) == ({"type": "plain"}, "frames")


def test_overrides_name_one_trainer_or_all():
    overrides = ["trainers.*.seed=7", "trainers.photos.name=007", "trainers.speech.data.num_frames=39"]
    first, second = load_config(TWO, overrides).trainers
    assert (first.seed, second.seed, first.num_frames, second.num_frames, second.name) == (7, 7, 39, 1, "007")
    assert load_config(one(), ["trainers.audio_video.num_frames=5"]).trainers[0].num_frames == 5
    with pytest.raises(ConfigError, match=r"trainers.speach: .*Did you mean 'speech'"):
        load_config(TWO, ["trainers.speach.seed=1"])


KEYS = {
    ("data", "num_frames", "num_frames"): [5, 22],
    ("validation", "seeds", "validation_seeds"): [[1], [2, 3]],
    ("preservation", "share", "preservation_share"): [0.25, 0.5],
    ("guidance_loss", "scale", "guidance_loss_scale"): [2.0, 3.0],
    ("health", "samples", "health_samples"): [1, 2],
}
CHANGES = st.lists(st.tuples(st.sampled_from(list(KEYS)), st.integers(0, 1), st.booleans()), max_size=4)


@given(CHANGES, CHANGES)
def test_the_last_value_wins_whichever_way_it_is_spelled(in_files, in_overrides):
    layers, overrides, expected = [one()], [], {}
    for (section, key, flat), choice, nested in in_files:
        value = expected[flat] = KEYS[section, key, flat][choice]
        layers.append({"trainers": [{section: {key: value}} if nested else {flat: value}]})
    for (section, key, flat), choice, nested in in_overrides:
        value = expected[flat] = KEYS[section, key, flat][choice]
        overrides.append(f"trainers.0.{f'{section}.{key}' if nested else flat}={value}")
    assert to_plain(load_config(layers, overrides)) == to_plain(load_config(one(**expected)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"health": {"samples": 1}, "health_samples": 1}, "health.samples: is also given as health_samples"),
        ({"data": {"dataset_name": "b"}}, "data.dataset_name: is also given as dataset_name"),
        ({"validation": {"intervl": 1}}, "validation.intervl: unknown key. Did you mean 'interval'"),
        ({"validation": {"interval": 0}}, "trainers.0.validation.interval: must be at least 1"),
        ({"validation": {"seeds": ["a"]}}, "trainers.0.validation.seeds.0: expected a whole number"),
        ({"preservation": True}, "preservation: is a section"),
    ],
)
def test_errors_name_a_key_as_it_was_written(keys, message):
    with pytest.raises(ConfigError, match=message):
        load_config(one(**keys))


def test_a_null_section_removes_what_came_before():
    recipe = {"extends": "character_24gb"}
    assert [t.preserved_share for t in load_config(recipe, ["trainers.*.preservation=null"]).trainers] == [0, 0]
    (first, _) = load_config(recipe | {"trainers": [{"validation": None, "validation_seeds": [5]}]}).trainers
    assert (first.validation_prompts, first.validation_seeds) == ([], [5])


class OwnData(AudioVideoTrainer):
    @dataclasses.dataclass(kw_only=True)
    class TrainerConfig(AudioVideoTrainer.TrainerConfig):
        data: dict[str, int] = setting(dict, "")
        validation_colour: str = setting("red", "")


def test_a_subclasss_key_named_like_a_section_keeps_its_meaning():
    source = one(data={"num_frames": 3}, validation={"colour": "blue"})
    (trainer,) = load_config(source, ["trainers.0.data.more=4", f"trainers.0.trainer_name={__name__}:OwnData"]).trainers
    assert (trainer.data, trainer.num_frames, trainer.validation_colour) == ({"num_frames": 3, "more": 4}, 124, "blue")


@pytest.mark.parametrize("name", recipes())
def test_a_recipe_uses_sections_and_prints_as_it_was_read(name):
    assert str(Recipe(recipes()[name])) == recipes()[name]
    for written, read in zip(
        yaml.safe_load(recipes()[name])["trainers"], load_config({"extends": name}).trainers, strict=True
    ):
        assert read.num_frames == written["data"]["num_frames"]


PROMPTS = ["${seed}", "${5 dollars", "\\${seed}", "\\\\${seed}", "???"]


def test_interpolation_sees_the_overrides_and_leaves_prompts_alone(monkeypatch):
    monkeypatch.setenv("PICTURES", "/pictures")
    prompts = [*PROMPTS, {"prompt": "${seed}", "first_frame": "${oc.env:PICTURES}/a.png"}]
    first = TRAINER | {"name": "speech", "task": "fl2va", "default_caption": "${seed}", "data": {"num_frames": 22}}
    first["validation"] = {"prompts": prompts, "num_frames": "${..num_frames}", "seeds": ["${seed}"]}
    second = TRAINER | {"num_frames": "${trainers.speech.data.num_frames}", "task": "fl2va"}
    second["validation_prompts"] = "${trainers.0.validation_prompts}"
    source = RUN | {
        "interpolate": True,
        "output_dir": "lr${optimizer.learning_rate}-\\${a}",
        "trainers": [first, second],
    }
    config = load_config(source, ["seed=5", "max_train_steps=${seed}", "trainers.0.num_frames=39"])
    assert config.output_dir.endswith("lr0.0001-${a}")
    first, second = config.trainers
    assert (config.max_train_steps, first.validation_seeds, first.default_caption) == (5, [5], "${seed}")
    assert (first.validation_num_frames, second.num_frames) == (39, 39)
    for trainer in config.trainers:
        *texts, last = trainer.validation_prompts
        assert (texts, last.prompt, last.first_frame) == (PROMPTS, "${seed}", "/pictures/a.png")
    assert to_plain(load_config(yaml.safe_load(to_yaml(config)))) == to_plain(config)


@pytest.mark.parametrize("text", ["${sede}", "${output_dir}", "${5 dollars", "${oc.env:H3CORE_NOT_SET}"])
def test_what_cannot_be_resolved_names_its_key(text):
    with pytest.raises(ConfigError, match=r"^output_dir: "):
        load_config(one() | {"interpolate": True, "output_dir": text})


def test_without_interpolate_a_path_gets_a_warning_and_a_prompt_none(caplog):
    source = one(validation_prompts=PROMPTS) | {"output_dir": "runs/${seed}"}
    assert load_config(source).output_dir.endswith("${seed}")
    load_config(source | {"interpolate": False})
    assert re.findall(r"(\S+) contains \$\{", caplog.text) == ["output_dir"]


def test_the_launcher_sees_the_merged_and_resolved_values():
    given = given_values([one() | {"parallel": {"shard": "${seed}"}}, {"interpolate": True, "seed": 2}])
    assert given["parallel"] == {"shard": 2}


def test_part_of_a_hydra_config_trains_and_samples(make_config):
    run = to_plain(make_config({"validation_prompts": ["a ${colour} circle"], "validation_num_inference_steps": 2}))
    whole = OmegaConf.create({"steps": 1, "run": run | {"max_train_steps": "${steps}"}})
    OmegaConf.set_struct(whole, True)
    assert load_config(whole.run).trainers[0].validation_prompts == ["a ${colour} circle"]
    assert load_config({**whole.run}).max_train_steps == train(whole.run).step == 1
    assert any(path.suffix == ".mp4" for path in sample(whole.run))


def test_a_missing_value_of_a_dict_config_is_named():
    with pytest.raises(ConfigError, match=r"trainers.0.dataset_name: is \?\?\?"):
        load_config(OmegaConf.create(one(dataset_name="???")))


def test_the_manuals_examples_read():
    extended, resolved = (load_config(yaml.safe_load(text)) for text in snippets("composing.md"))
    assert [(trainer.num_frames, trainer.trigger_word) for trainer in extended.trainers] == [
        (39, "m4ren"),
        (1, "m4ren"),
    ]
    assert resolved.output_dir.endswith("rank32-lr0.004")


def test_an_entry_that_may_be_meant_as_a_further_trainer_is_pointed_out(caplog):
    stills = {"name": "stills", "trainer_name": "video_only", "dataset_name": "photos"}
    assert len(load_config([one(), {"trainers": [{}, stills]}]).trainers) == 2
    assert [trainer.name for trainer in load_config([TWO, {"trainers": []}, {"trainers": [stills]}]).trainers] == [
        "stills"
    ]
    assert caplog.text == ""
    assert len(load_config([one(), {"trainers": [stills]}]).trainers) == 1
    assert "the entry 'stills' changes the trainer 'audio_video'" in caplog.text
    with pytest.raises(ConfigError, match="Did you mean 'speech'"):
        load_config([TWO, {"trainers": [{"name": "speach"}]}])


def test_overrides_are_interpolated_as_they_were_typed():
    overrides = ["output_dir=${seed}: a #2", "trainers.0.default_caption=sign: ${price}", "interpolate=true"]
    config = load_config(one(validation_prompts=[]), iter([*overrides, "trainers.0.validation.prompts.0=a: ${5"]))
    assert config.output_dir.endswith("0: a #2")
    assert (config.trainers[0].default_caption, config.trainers[0].validation_prompts) == ("sign: ${price}", ["a: ${5"])


def test_any_trainer_can_extend_a_recipe():
    (own,) = load_config({"extends": "miniature", "trainers": [{"trainer_name": f"{__name__}:OwnData"}]}).trainers
    assert (own.num_frames, own.data) == (22, {})
    plain = {"trainer_name": "examples.from_scratch:PlainFlowTrainer", "guidance_loss": None}
    assert load_config({"extends": "miniature", "trainers": [plain]}).trainers[0].num_frames == 22


def test_a_file_that_is_extended_twice_counts_once(write):
    write("base.yaml", one() | {"seed": 1})
    write("a.yaml", {"seed": 2})
    assert load_config({"extends": ["base.yaml", "a.yaml", "base.yaml"]}).seed == 2


def test_omegaconfs_containers_within_a_dict_and_values_that_come_later():
    prompts = OmegaConf.create({"x": "resolved", "prompts": ["a ${x}"]}).prompts
    assert load_config(one(validation_prompts=prompts)).trainers[0].validation_prompts == ["a ${x}"]
    assert load_config(OmegaConf.create(one() | {"seed": "???"}), ["seed=3"]).seed == 3


def test_endless_nesting_is_refused():
    with pytest.raises(ConfigError, match="refers to itself"):
        load_config(OmegaConf.create(one() | {"lora": {"rank": "${optimizer}"}, "optimizer": {"name": "${lora}"}}))
    with pytest.raises(ConfigError, match="over 32 levels"):
        load_config(one(), ["a." * 2000 + "b=1"])
