"""What is specific to the routes other than the five inference APIs."""
