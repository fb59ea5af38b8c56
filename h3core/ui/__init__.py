"""The local web page of `h3core ui`. It keeps its state in the same files as the commands."""
