"""Tables and text files, read by pyarrow a block at a time."""
