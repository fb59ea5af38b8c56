"""From a dataset to cached latents: entries, items, encoders, the cache, samples."""
