"""Evidence that a model, as it really runs, still is its source."""
