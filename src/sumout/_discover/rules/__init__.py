"""What each family of primitives does to tables and sums."""
