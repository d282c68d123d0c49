"""`fedbias.debias`: removing the bias, and measuring what remains."""
