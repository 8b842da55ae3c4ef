"""Models, the decode loop and the commands, built on orbitquant.kernels."""
