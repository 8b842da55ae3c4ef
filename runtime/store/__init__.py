"""Where a model comes from, and where it runs: folders, the hub, the cache and the back end."""
