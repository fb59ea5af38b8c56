"""Names that a release offered, and that the API reference no longer lists. Each is a thin wrapper that stays."""
