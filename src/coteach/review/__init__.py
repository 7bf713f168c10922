"""The local page on which a person confirms or fixes labels."""
