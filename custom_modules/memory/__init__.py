"""Ways to hold less on the device: recomputing, chunking, offloading, streaming, folding and quantising."""
