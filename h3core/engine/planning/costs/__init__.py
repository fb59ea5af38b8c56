"""What a pass costs in memory and FLOPs, traced on fake tensors or estimated."""
