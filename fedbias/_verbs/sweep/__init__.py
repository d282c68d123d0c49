"""`fedbias.sweep`: many settings, here or on workers."""
