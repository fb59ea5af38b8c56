"""The recipe of the miniature H3. `python -m miniature` rebuilds it; nothing here ships in the wheel."""
