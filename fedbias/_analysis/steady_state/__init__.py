"""What is known of a stationary law before it is measured, or the reason why there is none."""
