"""The `orbitquant` command: one module for each subcommand."""
