"""`fedbias.run`: a long simulation's plan, running sums, checks and checkpoints."""
