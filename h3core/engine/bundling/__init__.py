"""Move a job to another machine: one folder with its config, its part of the cache, and its checkpoint."""
