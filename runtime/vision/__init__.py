"""Images, and the towers that turn them into embeddings."""
