"""One round as a function of its state and its named random inputs."""
