"""The root of the clients' mean gradient, and the objective's scales around it."""
