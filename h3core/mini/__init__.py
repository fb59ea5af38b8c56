"""The miniature H3, the world it was trained on, and a scorer for that world."""
