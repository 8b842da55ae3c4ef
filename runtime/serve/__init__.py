"""The OpenAI-compatible server, and the thread that runs the scheduler for it."""
