"""Hold the report's figures for a merge against the predictions of a miniature with all of its layers merged."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from diffusers import MiniMaxH3Transformer3DModel

from h3core import load_config, train
from h3core.engine.stages.blueprint import make_blueprint
from h3core.engine.stages.data import scan_data
from h3core.engine.verification import first_inputs
from h3core.mini import MINI_FOLDER, draw_clips
from h3core.weights.lora_dialects import read_lora
from h3core.weights.lora_file import Lora
from h3core.weights.merging import measure_survival, merged_in_bf16, merged_in_int8
from h3core.weights.source import open_source

CHANGES = (0.016, 0.005, 0.0016, 0.0005)  # of the weights, as in the measurements with ComfyUI itself
Rounding = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # (weight, update) -> what the update becomes


@torch.no_grad()
def prediction(lora: Lora, rounding: Rounding, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    model = MiniMaxH3Transformer3DModel.from_pretrained(MINI_FOLDER / "transformer")
    for name, pair in lora.items():
        weight = model.get_submodule(name).weight
        weight += rounding(weight, pair.scale * pair.up @ pair.down)
    return model(**inputs).sample


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        draw_clips(folder / "clips", 4)
        trainer = {"trainer_name": "audio_video", "dataset_name": folder / "clips", "resolution": 64, "num_frames": 22}
        config = {"pretrained_model_name_or_path": "mini", "output_dir": folder / "run", "cache_dir": folder / "cache"}
        config |= {"max_train_steps": 100, "lora": {"rank": 16}, "report_to": [], "trainers": [trainer]}
        trained = read_lora(train(config).loras["default"])[0]
        scan_data(blueprint := make_blueprint(load_config(config)))
        blueprint.transformer.proj_in.to_empty(device="cpu")  # where the inputs go
        inputs = {name: value for name, value in first_inputs(blueprint).items() if name != "layout"}
    source = open_source(MINI_FOLDER / "transformer")
    base, own_size = prediction({}, merged_in_bf16, inputs), measure_survival(trained, source).change
    print("| Change of the weights | bf16: reported | in the prediction | int8: reported | in the prediction |")
    print("|---" * 5 + "|")
    for change in CHANGES:
        lora = {name: pair._replace(scale=pair.scale * change / own_size) for name, pair in trained.items()}
        exact, reported, cells = prediction(lora, lambda _, update: update, inputs), measure_survival(lora, source), []
        in_int8 = partial(merged_in_int8, generator=torch.Generator().manual_seed(1))
        for share, rounding in ((reported.bf16, merged_in_bf16), (reported.int8, in_int8)):
            error = float((prediction(lora, rounding, inputs) - exact).norm() / (exact - base).norm())
            cells += [f"{share:.1%}", f"{max(0, 1 - error):.1%}"]
        print("", f"{change:.2%}", *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
