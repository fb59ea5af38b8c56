"""The ways to compute attention and the MLP."""
