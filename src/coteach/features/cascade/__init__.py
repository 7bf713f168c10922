"""A cascade: a large backbone's features for the images on which a small one is uncertain.

For the other images they are imputed from the small backbone's, so every row has the same columns
and one model serves them all. The gate reads the image alone, never its label.
"""
