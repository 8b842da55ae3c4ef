"""Batch jobs: a file of requests in, one result each out, on this machine or over Ray."""
