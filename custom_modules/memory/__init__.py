"""Ways to use less device memory: recomputing, chunking, offloading, streaming, folding and quantising."""
