"""The manual's examples run."""

import re
import sys
import types

import yaml

from h3core import train
from h3core.custom_modules import AttnConfig
from tests.support import ROOT, read_metrics

EXTENDING = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")


def test_the_example_processor_and_trainer_train(make_config, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_module", module := types.ModuleType("my_module"))
    for code in re.findall(r"```python\n(.*?)```", EXTENDING, re.DOTALL)[:2]:
        exec(code, vars(module))
    attn_config = {"attention": {"type": "my_module:GatedAttention", "start": 0.9}}
    folder = train(
        make_config({"trainer_name": "my_module:CalmTrainer", "calm": 2, "attn_config": attn_config})
    ).output_dir
    figures = {name.removeprefix("CalmTrainer/"): value for name, value in read_metrics(folder)[0].items()}
    assert abs(figures["loss"] - figures["video_loss"] - figures.get("audio_loss", 0) - 2 * figures["penalty"]) < 1e-5
    assert (folder / "extra_weights.safetensors").is_file()


def test_the_example_attn_config_reads():
    (text,) = re.findall(r"```yaml\n(.*?)```", EXTENDING, re.DOTALL)
    config = AttnConfig.from_dict(yaml.safe_load(text)["attn_config"])
    assert [config.for_block(index)[0].type for index in (9, 10, 39, 40)] == ["dense", "frames", "frames", "dense"]
