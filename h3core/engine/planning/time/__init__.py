"""How long a plan takes: the speed of a card, of a step, and of a whole run."""
