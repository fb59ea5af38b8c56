"""What drives trainers: the three verbs, the run's config, its stages, the loop and validation."""
