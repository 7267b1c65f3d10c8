"""Find which entries of the tables are impossible or equal, and compute one entry of each class."""
