"""Inspect entries and cut them into items, without any weights."""
