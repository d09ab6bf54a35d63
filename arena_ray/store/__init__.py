"""Files named by their content, written atomically, in a folder or an object store."""
