"""Small jobs on the messy data that users bring, each beside default Adam."""
