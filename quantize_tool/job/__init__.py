"""One conversion's model and data: read, captured, checked and fitted."""
