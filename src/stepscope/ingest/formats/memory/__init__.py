"""Files that tell of memory alone."""
