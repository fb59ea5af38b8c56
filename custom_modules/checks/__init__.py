"""Compare processors and blocks with the stock ones."""
