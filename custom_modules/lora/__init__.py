"""LoRA adapters on the transformer."""
