"""Anyone's table of runs, read into one DataFrame with our column names."""
