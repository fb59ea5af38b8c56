"""Make a run shorter: the shortcuts that there are, what each would save, and which a given time needs."""
