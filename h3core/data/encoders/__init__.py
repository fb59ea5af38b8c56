"""Encode items and prompts into the cache, one encoder at a time."""
