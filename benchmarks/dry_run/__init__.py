"""A few steps of `train` at the released size, on the simulated card and without tensor values."""
