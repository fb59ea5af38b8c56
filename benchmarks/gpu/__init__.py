"""Whole training steps on a GPU, with random weights of the released size. Nothing is downloaded."""
