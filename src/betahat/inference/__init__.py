"""What follows from a solution, by algebra or by one more pass. Knows nothing of which source it runs on."""
