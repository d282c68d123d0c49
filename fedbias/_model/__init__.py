"""The federation that settings describe, its optimum, and one round of it."""
