"""Running methods over protocols and seeds, and the resulting tables."""
