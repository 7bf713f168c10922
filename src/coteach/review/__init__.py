"""The local web page on which a user confirms or corrects labels."""
