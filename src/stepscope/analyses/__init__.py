"""One question a file. Analyses read tables and return data."""
