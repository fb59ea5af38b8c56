"""Random stock models in which every tensor counts."""

import torch


def random_model(model_class, **config):
    """Norms, gates and biases get noise: they start as ones or zeros, which would hide a mix-up among them."""
    model = model_class(**config).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return model
