"""From a dataset to samples: `sources`, `scan`, `encoders` and `cache`, and the records that pass between them."""
