"""Files of tensors and their plain metadata."""
