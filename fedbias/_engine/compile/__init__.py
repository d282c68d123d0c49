"""Turning a round into a fused kernel that runs a block of rounds."""
