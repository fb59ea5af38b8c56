"""Compare a trainer's loss with a formula on the stock transformer."""

import torch

from tests.support import assemble, stock_only

mse = torch.nn.functional.mse_loss


def moved(config):
    """A trainer whose weights are no longer the base's."""
    assembly = assemble(config)
    generator = torch.Generator().manual_seed(0)
    for weight in assembly.trained_weights().values():
        weight.data += 0.03 * torch.randn(weight.shape, generator=generator)
    assembly.transformer.set_attn_config(assembly.trainers[0].active_in["training"])
    return assembly.trainers[0]


def outputs(model, inputs):
    return [part[0] for part in model(**stock_only(inputs), return_dict=False)]


def assert_same_loss(trainer, sample, expected):
    weights = [weight for weight in trainer.transformer.parameters() if weight.requires_grad]
    theirs = torch.autograd.grad(expected, weights, materialize_grads=True)
    loss = trainer.forward_step(sample, trainer.shared_modules)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, weights, materialize_grads=True), theirs)
