"""How `init` fits a recipe to the user's dataset, trigger word and ComfyUI files. Each step says what it did."""
