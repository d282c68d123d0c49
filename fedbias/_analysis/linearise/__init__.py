"""The round's fixed point, its derivative there, and whether it is stable."""
