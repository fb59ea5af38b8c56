"""Write small files in other programs' formats, and what stock diffusers and transformers compute from their weights.

Nothing here may use h3core's names, row orders, rotation or quantisation: a mistake in a reader would then be in the
files too, and no test could see it.
"""
