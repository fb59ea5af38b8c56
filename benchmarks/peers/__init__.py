"""Our training step beside stock diffusers' and other trainers'. Run it as `python -m benchmarks.peers`."""
