"""Files to frames and sound, and back."""
