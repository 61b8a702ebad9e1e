"""Episodes, sizes and damage, for people to look at."""
