"""Many requests at once: the scheduler, and the OpenAI-compatible server over it."""
