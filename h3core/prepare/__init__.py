"""From raw videos, photos and sound to a manifest of captioned clips. `run` drives the stages."""
