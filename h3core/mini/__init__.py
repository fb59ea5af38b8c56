"""The miniature H3, the world it was trained on, and a scorer for that world."""

from h3core.mini.clips import draw_clips, draw_scene
from h3core.mini.scorer import Reading, read_file
from h3core.mini.world import random_scene
from h3core.weights.pretrained import MINI_FOLDER

__all__ = ["MINI_FOLDER", "Reading", "draw_clips", "draw_scene", "random_scene", "read_file"]
