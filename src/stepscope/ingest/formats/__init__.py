"""One module per format. Each turns files into a `Recording`."""
