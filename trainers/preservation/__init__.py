"""Hold the model to the frozen base on prompts without the concept, with no class dataset."""
