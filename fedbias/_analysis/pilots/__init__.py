"""Short trial chains, which show whether a round settles and how it responds."""
