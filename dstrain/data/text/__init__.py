"""Text as packed rows of tokens: files → records → tokens in a cache → rows."""
