"""One fetch of a streamed block for all passes of a small sample."""

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from h3core import load_config, train
from h3core.custom_modules.memory.host import HostTensor
from h3core.device import GIB
from h3core.engine.planning.budgets import Budgets
from h3core.engine.planning.config import MemoryConfig
from h3core.engine.planning.costs.tracing import Cost, StepCosts
from h3core.engine.planning.search import Demand, Search, StepDemand
from h3core.engine.planning.time.cards import Rates

pytestmark = pytest.mark.usefixtures("shared_cache")


@pytest.mark.quick
def test_only_a_sample_that_waits_for_the_bus_holds_blocks_and_only_in_the_room_that_it_leaves():
    def costs(size):
        keeps = {"inputs": 1, "attention": 2, "all": 6}
        block = {keep: Cost(size * kept, 8 * size, flops=size * (100 - 5 * kept)) for keep, kept in keeps.items()}
        return StepDemand(StepCosts(Cost(), Cost(), [block] * 10, extra_passes=2), calls=1)

    demand = Demand([costs(25), costs(1)], resident=1000, movable=[100] * 10)
    budgets, rates = Budgets(950, GIB), Rates(100, 100, 100)
    choice = Search(demand, MemoryConfig(offload_activations=False), budgets, rates).choose()
    streamed = sum(plan.stream for plan in choice[0])
    assert [sum(plan.hold for plan in plans) for plans in choice] == [0, (950 - 17 - 1200 + 100 * streamed) // 100]
    assert demand.fits(choice, budgets)
    decoding = Demand([costs(25), costs(1)._replace(may_hold=False)], resident=1000, movable=[100] * 10)
    assert not any(plan.hold for plan in Search(decoding, MemoryConfig(), budgets, rates).choose()[1])
    unheld = Search(demand, MemoryConfig(offload_activations=False, stream_blocks=True), budgets, rates).choose()
    assert not any(plan.hold for plans in unheld for plan in plans)
    assert demand.seconds(choice, rates, GIB) < demand.seconds(unheld, rates, GIB)


def test_a_held_block_is_fetched_once_a_step_with_the_same_lora(make_config, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    Image.new("RGB", (64, 64), "red").save(tmp_path / "data" / "still.png")
    keys = {
        "dataset_name": tmp_path / "data",
        "default_caption": "red",
        "audio_anchor_weight": 1,
        "train_batch_size": 2,
    }
    taken, take = [], HostTensor.take
    monkeypatch.setattr(HostTensor, "take", lambda tensor: taken.append(tensor) or take(tensor))

    def run(name, **memory):
        taken.clear()
        config = make_config(keys, output_dir=tmp_path / name, memory={"stream_blocks": True, **memory})
        lora = load_file(train(load_config(config), ["max_train_steps=1"]).loras["default"])
        return lora, len(taken) / len(set(map(id, taken)))

    (held, held_fetches), (plain, fetches) = run("held", budget_gib=1), run("plain")
    torch.testing.assert_close(held, plain, atol=0, rtol=0)
    assert (held_fetches, fetches > 6) == (1, True)
