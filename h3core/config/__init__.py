"""Strict dataclass configs, read from YAML."""
