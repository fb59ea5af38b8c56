"""Recipes: one commented YAML file for each job."""

if __name__ != "h3core.configs":  # a second name would load every class twice
    raise ImportError("Import this package as h3core.configs, not as configs.")
