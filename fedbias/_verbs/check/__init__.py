"""`fedbias.check`, and the checks that it runs on a plugin."""
