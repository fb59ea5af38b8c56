"""Optimizers, and the float32 copies that they step."""
