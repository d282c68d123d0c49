"""Linear operators, Krylov solves, derivatives and round-off, apart from any federation."""
