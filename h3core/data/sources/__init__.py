"""List a dataset: folders, manifests, hub datasets and Parquet latents, as entries."""
