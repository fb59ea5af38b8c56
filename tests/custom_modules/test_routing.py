"""Token routing against stock blocks under a dense mask."""

import pytest
import torch

from h3core import ConfigError, ProcessorError
from h3core.custom_modules import AttnConfig, DenseAttention, RandomRouting, RoutingProcessor
from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.engine.planning.costs.meter import Meter
from h3core.engine.planning.costs.tracing import trace
from h3core.engine.planning.search import activation_peak
from tests.custom_modules.test_memory import MIXED, PLANS, folder, ours, stock_like  # noqa: F401
from tests.custom_modules.test_transformer import CHUNKED, outputs_and_gradients
from tests.support import random_inputs, stock_only

# ruff: noqa: F811  `folder` is a fixture

HERE = "tests.custom_modules.test_routing"
ROUTING = {"type": f"{HERE}:Telling", "share": 0.5, "blocks": [1, 2]}


class Telling(RandomRouting):
    def forward(self, hidden_states, layout, generator):
        chosen = super().forward(hidden_states, layout, generator)
        self.report("chosen", chosen)
        return chosen


def masked(stock, layout, chosen, blocks):
    """In these blocks no row attends to a skipping one, and a skipping one keeps its value."""
    passes = torch.arange(layout.num_rows) < layout.video_start
    passes[layout.video_start + chosen] = True
    for block in (stock.transformer_blocks[index] for index in blocks):
        block.attn.register_forward_pre_hook(
            lambda _, args, kwargs: (args[:2], {"attention_mask": passes[None]}), with_kwargs=True
        )
        block.register_forward_hook(lambda _, args, output: torch.where(passes[:, None], output, args[0]))
    return stock


def with_clean_first_frame(inputs, in_place):
    """Give the target's first frame a time of its own, and leave the layout in that `pack` made."""
    layout, indices = inputs["layout"], inputs["timestep_indices"]
    indices = indices if in_place else indices.clone()
    indices[layout.video_start : layout.video_start + layout.rows_per_frame] = len(inputs["timestep"])
    return inputs | {"timestep_indices": indices, "timestep": torch.cat([inputs["timestep"], torch.ones(1)])}


@pytest.mark.parametrize(("in_place", "routing"), [(True, None), (False, None), (False, ROUTING)])
def test_times_that_are_edited_after_packing_count(folder, in_place, routing):
    model, inputs = ours(folder, MIXED), with_clean_first_frame(random_inputs(), in_place)
    with model.activate(AttnConfig(routing=routing)), model.collect() as reports:
        found = outputs_and_gradients(model, inputs)
    stock = stock_like(model, folder)
    if routing:
        (chosen,) = reports["chosen"]
        assert len(chosen) == inputs["layout"].video_rows // 2
        masked(stock, inputs["layout"], chosen, (1, 2))
    torch.testing.assert_close(found, outputs_and_gradients(stock, stock_only(inputs)), atol=1e-5, rtol=1e-4)


def routes(model, **inputs):
    with model.collect() as reports:
        model(**random_inputs(**inputs))
    return [chosen.tolist() for chosen in reports.get("chosen", [])]


@pytest.mark.parametrize(
    ("plans", "mlp", "blocks"),
    [
        (None, "plain", [0, 3]),
        (PLANS["attention"], CHUNKED, [1, 2]),
        (MIXED, CHUNKED, [1, 3]),
        (MIXED, "plain", [0, 0]),
    ],
)
def test_routing_equals_a_dense_mask(folder, plans, mlp, blocks):
    model, inputs = ours(folder, plans), random_inputs()
    with model.activate(AttnConfig(mlp=mlp, routing=ROUTING | {"blocks": blocks})), model.collect() as reports:
        found = outputs_and_gradients(model, inputs)
    (chosen,) = reports["chosen"]
    assert len(chosen) == 9
    oracle = masked(stock_like(model, folder), inputs["layout"], chosen, range(blocks[0], blocks[1] + 1))
    torch.testing.assert_close(found, outputs_and_gradients(oracle, stock_only(inputs)), rtol=1e-3, atol=2e-5)


def test_a_samples_passes_share_a_route_and_stills_and_inference_have_none(folder):
    model = ours(folder)
    model.set_attn_config(AttnConfig(routing=ROUTING))
    with model.routed_by(1):
        first = routes(model)
        with torch.no_grad():
            assert routes(model, text_rows=1) == first != []
        assert routes(model, frames=1) == []
    with model.routed_by(2):
        assert routes(model) != first
    with torch.no_grad():
        assert routes(model) == []


def test_skipping_rows_and_untrained_blocks_cost_nothing(folder):
    model, sizes = ours(folder, [BlockPlan("attention", offload=True)] * 4), []
    model.transformer_blocks[:2].requires_grad_(False)
    for block in model.transformer_blocks:
        block.attn.to_q.register_forward_pre_hook(lambda _, args, at=block.index: sizes.append((at, args[0].shape[1])))
    copied = []
    with model.activate(AttnConfig(routing=ROUTING)), Meter(ignore=lambda t: t.dtype != torch.uint8) as on_host:
        model.on_part = lambda *_: copied.append(on_host.live > 0)
        model(**random_inputs()).sample.sum().backward()
    assert sizes == [(0, 37), (1, 28), (2, 28), (3, 37), (3, 37), (2, 28)]
    assert copied == [False] * 4 + [True] * 3  # block, route, block, block; rejoin, block, head


class ReadsFrames(DenseAttention):
    def attend(self, query, key, value, layout):
        return super().attend(query, key, value, layout) / layout.latent_frames


class Repeats(RoutingProcessor):
    def forward(self, hidden_states, layout, generator):
        return torch.tensor([1, 1])


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"attention": "frames"}, ConfigError, "routing.*block 1.*frames"),
        ({"overrides": [{"blocks": [2, 3], "attention": "frames"}]}, ConfigError, "routing.*block 2.*frames"),
        ({"routing": "random"}, ConfigError, r"routing\.blocks.*last block"),
        ({"routing": {"blocks": [0, 10**12]}}, ConfigError, r"routing\.blocks.*last block"),
        ({"routing": {"share": 1}}, ConfigError, r"routing\.share"),
        ({"attention": f"{HERE}:ReadsFrames"}, ProcessorError, "latent_frames"),
        ({"routing": {"type": f"{HERE}:Repeats", "blocks": [1, 2]}}, ProcessorError, "Repeats.*distinct"),
    ],
)
def test_what_cannot_work_is_refused_by_name(folder, config, error, message):
    model = ours(folder, lora=False)
    with pytest.raises(error, match=message), model.activate(AttnConfig(**{"routing": ROUTING} | config)):
        model(**random_inputs())
    with model.activate(AttnConfig(routing=ROUTING, overrides=[{"blocks": 3, "attention": "frames"}])):
        assert routes(model)


class Scoring(RoutingProcessor):
    def build(self, config):
        self.score = torch.nn.Linear(config.hidden_size, 1)

    def forward(self, hidden_states, layout, generator):
        return self.score(hidden_states[0, layout.video_start :]).flatten().topk(layout.video_rows // 4).indices


@pytest.mark.parametrize("routing", [ROUTING, {"type": f"{HERE}:Scoring", "blocks": [1, 3]}], ids=["random", "own"])
def test_a_trace_counts_what_a_routed_pass_does(folder, routing):
    def forward(model, device):
        video, audio = model(**random_inputs(frames=40, device=device), return_dict=False)
        return video.square().mean() + audio.square().mean()

    config, plans = AttnConfig(mlp={"type": "chunked", "chunk_size": 64}, routing=routing), PLANS["attention"]
    model = ours(folder, plans)
    model.transformer_blocks[:2].requires_grad_(False)
    model.set_attn_config(config)
    model.transformer_blocks[1].requires_grad_(False)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.grad = torch.zeros_like(weight)
    with Meter() as real:
        forward(model, "cpu").backward()
    costs = trace(model, config, lambda: forward(model, "meta"), ["attention"])
    flops = costs.flops_by_kind(["attention"] * 4)
    assert (costs.first_trained, flops.attention) == (2, real.attention_flops)
    assert flops.total == pytest.approx(real.flops, rel=0.06)  # block 2 is counted with a gradient for its input
    assert activation_peak(costs, plans) == pytest.approx(real.peak, rel=0.1)
