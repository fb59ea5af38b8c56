"""What `h3core lora` does: inspect, resize, merge and extract. Only the last needs a base model."""
