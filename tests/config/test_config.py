"""Reading, overriding, refusing and writing configs."""

import runpy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from h3core import ConfigError, load_config, train
from h3core.config.schema import to_plain
from h3core.config.text import to_yaml
from h3core.custom_modules import AttnConfig, PlainMLP, register_processor
from h3core.engine.stages.blueprint import check_trainers_processors, make_blueprint
from tests.support import ROOT

MINIMAL = """
pretrained_model_name_or_path: MiniMaxAI/MiniMax-H3
output_dir: out
trainers:
  - trainer_name: audio_video
    dataset_name: clips/
"""


@pytest.fixture(scope="module")
def minimal(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "run.yaml"
    path.write_text(MINIMAL)
    return path


def test_defaults(minimal):
    config = load_config(minimal)
    (trainer,) = config.trainers
    assert (config.lora.rank, config.optimizer.learning_rate, config.max_train_steps) == (32, 1e-4, 1000)
    assert (trainer.name, trainer.resolution, trainer.num_frames) == ("audio_video", (480, 832), 124)
    assert [config.optimizer.schedule(1000)(step) for step in (1, 1000)] == [1, 1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1024", (1024, 1024)),
        ('"1024"', (1024, 1024)),
        ("[480, 832]", (480, 832)),
        ('"[480, 832]"', (480, 832)),
        ("480x832", (480, 832)),
    ],
)
def test_resolutions(minimal, text, expected):
    assert load_config(minimal, [f"trainers.0.resolution={text}"]).trainers[0].resolution == expected


def test_overrides(minimal):
    overrides = [
        "optimizer.learning_rate=2e-5",
        "lora=null",
        "mixed_precision=no",
        "report_to=[]",
        "trainers[0].name=007",
    ]
    overrides += ["trainers.0.validation_prompts=[]", "trainers.0.validation_prompts.0=scene 1: a cat # asleep"]
    overrides += ["trainers.0.attn_config.mlp={type: chunked}", "trainers.0.attn_config.mlp.chunk_size=9"]
    config = load_config(minimal, overrides)
    assert (config.optimizer.learning_rate, config.lora, config.mixed_precision, config.report_to) == (
        2e-5,
        None,
        "no",
        [],
    )
    assert (config.trainers[0].name, config.trainers[0].validation_prompts) == ("007", ["scene 1: a cat # asleep"])
    assert config.trainers[0].attn_config == AttnConfig(mlp={"type": "chunked", "chunk_size": 9})


@pytest.mark.parametrize(
    ("override", "key", "hint"),
    [
        ("max_trian_steps=3", "max_trian_steps", "'max_train_steps'"),
        ("optimizer.learnig_rate=1", "optimizer.learnig_rate", "'learning_rate'"),
        ("trainers.0.num_frame=22", "trainers.0.num_frame", "'num_frames'"),
        ("trainers.0.trainer_name=audiovideo", "trainers.0.trainer_name", "'audio_video'"),
        ("trainers.0.trainer_name=no.such:Thing", "trainers.0.trainer_name", "cannot import"),
        ("trainers.0.trainer_name=h3core.trainers:BasicTrainer", "trainers.0.trainer_name", "does not define"),
        ("trainers.0.trainer_name=pathlib:Path", "trainers.0.trainer_name", "subclass of BasicTrainer"),
        ("trainers.0.attn_config.mlp.type=chunk", "trainers.0.attn_config.mlp.type", "'chunked'"),
        ("trainers.0.attn_config.mlp={type: chunked, size: 3}", "trainers.0.attn_config.mlp.size", "chunk_size"),
        (
            "trainers.0.attn_config.mlp={type: chunked, chunk_size: 0}",
            "trainers.0.attn_config.mlp.chunk_size",
            "at least 1",
        ),
        ("trainers.0.attn_config.attention.backend=natve", "trainers.0.attn_config.attention.backend", "'native'"),
        (
            "trainers.0.attn_config.overrides=[{blocks: [3, 1]}]",
            "trainers.0.attn_config.overrides.0.blocks",
            "first, last",
        ),
        ("trainers.0.attn_config.adapters=[defualt]", "trainers.0.attn_config.adapters", "'default'"),
        ("trainers.0.attn_config.overrides=[{blocks: 50}]", "trainers.0.attn_config.overrides.0.blocks", "last block"),
        ("trainers.0.resolution=[480, 830]", "trainers.0.resolution", "[480, 832]"),
        ("trainers.0.resolution=big", "trainers.0.resolution", "[height, width]"),
        ("trainers.0.num_frames=120", "trainers.0.num_frames", "107 or 124"),
        ("trainers.0.validation_num_frames=3", "trainers.0.validation_num_frames", "1 or 5"),
        ("trainers.0.validation_prompts=a cat", "trainers.0.validation_prompts", "[brackets]"),
        ("trainers.0.training_step_interval=2", "trainers", "step 1"),
        ("trainers.0.max_train_steps=1", "trainers", "step 2"),
        ("trainers.0.name=../x", "trainers.0.name", "letters"),
        ("trainers.0.dataset_name=/no/such/clips", "trainers.0.dataset_name", "does not exist"),
        (
            "trainers.0={trainer_name: video_only, audio_loss_weight: 1}",
            "trainers.0.audio_loss_weight",
            "no audio loss",
        ),
        ("trainers.5.seed=1", "trainers.5.seed", "position"),
        ("seed=1.5", "seed", "whole number"),
        ("seed=true", "seed", "whole number"),
        ("lora.rank=0", "lora.rank", "at least 1"),
        ("lora.target_modules=[to_q, to_z]", "lora.target_modules.1", "matches nothing"),
        ("lora.blocks=[0, 2]", "lora.blocks", "last block"),
        ("lora={blocks: 0, target_modules: [transformer_blocks.1.attn]}", "lora.blocks", "none of the target_modules"),
        (f"trainers.0.seed={2**70}", "trainers.0.seed", "at most"),
        ("adapters.spare.rank=2", "adapters.spare", "no trainer"),
        ("trainable_modules=[.to_q]", "trainable_modules", "lora: null"),
        ("optimizer.learning_rate=.nan", "optimizer.learning_rate", "a number"),
        ("optimizer.name=adam", "optimizer.name", "'adamw'"),
        ("optimizer.options.amsgrd=true", "optimizer.options.amsgrd", "'amsgrad'"),
        ("optimizer.lr_scheduler=cosin", "optimizer.lr_scheduler", "'cosine'"),
        (
            "optimizer.param_groups=[{pattern: norm1, learning_rate: 1}]",
            "optimizer.param_groups.0.pattern",
            "matches nothing",
        ),
        ("report_to=[wandbb]", "report_to.0", "'wandb'"),
        ("pretrained_model_name_or_path=/no/such/model", "pretrained_model_name_or_path", "not a folder"),
        ("transformer_path=/no/such/file", "transformer_path", "/no/such/file"),
    ],
)
def test_a_bad_setting_stops_the_run_before_it_writes_anything(make_config, tmp_path, override, key, hint):
    with pytest.raises(ConfigError) as caught:
        train(make_config(cache_dir=tmp_path / "cache"), [override])
    assert caught.value.key == key
    assert hint in caught.value.problem
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "key: value"),
        ("- a", "key: value"),
        ("a: [1", "not valid YAML"),
        (MINIMAL + "output_dir: twice", "duplicate key"),
        (MINIMAL + 'cache_dir: "C:\\Users"', "single quotes"),
        (MINIMAL + "seed:\xa01\nrevision: a", "no-break space"),
        (MINIMAL + "cache_dir: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (MINIMAL.replace("output_dir: out", ""), "output_dir: is required"),
        (MINIMAL + "    trigger_word: no", "trigger_word: expected text.*quotes"),
        (MINIMAL + "    name: a\n  - {trainer_name: overfit, dataset_name: x, name: A}", "used twice"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "run.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(minimal, tmp_path, encoding):
    (tmp_path / "run.yaml").write_bytes(MINIMAL.replace("\n", "\r\n").encode(encoding))
    assert load_config(tmp_path / "run.yaml") == load_config(minimal)


awkward = st.sampled_from(
    ["${5 dollars", "${oc.env:HOME}", "???", "\\???", "1e-4", "no", "null", "\\${x}", "a: b", "猫", "#", "\n"]
)


@given(st.lists(awkward | st.text(st.characters(exclude_categories=["Cs", "Co"]), max_size=8), max_size=3).map("".join))
def test_any_prompt_survives_the_written_config(minimal, prompt):
    values = to_plain(load_config(minimal))
    values["trainers"][0]["validation_prompts"] = [prompt]
    config, path = load_config(values), minimal.with_name("again.yaml")
    path.write_text(to_yaml(config), encoding="utf-8")
    assert config.trainers[0].validation_prompts == [prompt]
    assert load_config(path) == config


def test_registered_processors_and_a_frozen_attn_config():
    register_processor("mine")(type("Mine", (PlainMLP,), {}))
    config = AttnConfig(overrides=[{"blocks": "1-2", "mlp": "mine"}, {"blocks": 2, "mlp": "chunked"}])
    assert [config.for_block(index)[1].type for index in range(4)] == ["plain", "mine", "chunked", "plain"]
    assert {config, AttnConfig.from_dict(config.to_dict())} == {config}
    with pytest.raises(AttributeError):
        config.mlp = "plain"
    with pytest.raises(ValueError, match="taken"):
        register_processor("chunked")(PlainMLP)


@pytest.mark.parametrize("recipe", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_recipes_fit_the_released_architecture(recipe, tmp_path):
    (folder := tmp_path / load_config(recipe).partition).mkdir()
    (folder / "config.json").write_text("{}")  # the stock class's defaults are the released model
    blueprint = make_blueprint(load_config(recipe, [f"pretrained_model_name_or_path={tmp_path}"]))
    check_trainers_processors(blueprint)
    assert sum(weight.numel() for weight in blueprint.transformer.parameters()) > 33e9


def test_the_config_reference_is_current():
    render = runpy.run_path(str(ROOT / "docs" / "generate_config.py"))["render"]
    assert (ROOT / "docs" / "config.md").read_text(encoding="utf-8") == render(), "run docs/generate_config.py"
