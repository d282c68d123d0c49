"""The checks of plugins that come before any long work. `fedbias.check` adds dearer ones."""
