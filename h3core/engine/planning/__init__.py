"""Choose the fastest settings that fit: trace a step on fake tensors, then decide block by block."""
