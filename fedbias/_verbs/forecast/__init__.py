"""The error of one run of finite length, and the settings that make it least."""
