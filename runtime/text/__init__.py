"""Text models: tokenizers, prompts and replies."""
