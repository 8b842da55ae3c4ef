"""Runs requests on a network: the scheduler, the decode step and the paged cache."""
