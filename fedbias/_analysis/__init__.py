"""What can be known of a stationary law without measuring it."""
