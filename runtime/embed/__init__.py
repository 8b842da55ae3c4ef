"""Embedding models, which turn each text into a vector."""
