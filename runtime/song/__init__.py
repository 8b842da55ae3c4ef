"""YuE2: lyrics and style to a score, to codes, to latents, to audio."""
