"""What a run shows: metrics, pictures and trackers."""
