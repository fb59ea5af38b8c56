"""Preservation: keep the model as it was on prompts that do not show the concept."""
