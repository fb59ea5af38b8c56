"""Each runs on the miniature from the repository's root; README.md beside them says how."""
