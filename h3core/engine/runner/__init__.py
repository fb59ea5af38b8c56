"""Run one trainer: its data, its place in that data, its memory plans, its backward passes and its validations."""
