"""Harmony, the format of gpt-oss, in which a reply is a run of messages on channels."""
