"""Reports: the versioned JSON document, its HTML and Markdown views, and the comparison of two."""
