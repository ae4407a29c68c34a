"""From a table to an answer, built on the primitives alone."""
