"""The parts that `BasicTrainer` is made of."""
