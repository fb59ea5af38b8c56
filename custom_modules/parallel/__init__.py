"""One transformer on several processes: its weights sharded, or its rows."""
