"""The latent cache, and the keys of its entries."""

from h3core.data.cache.store import Cache

__all__ = ["Cache"]
