"""`fedbias.predict` and `fedbias.expand`: the second-order expansion of a round."""
