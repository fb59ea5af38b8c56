"""The code that runs trainers: train, preprocess and sample, the run's config, its stages, the loop and validation."""
