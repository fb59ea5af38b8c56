"""Measure a model as it trains, say what is wrong with it, pick its best step, and write the report."""
