"""Whole methods, each a short subclass with its config beside it."""
