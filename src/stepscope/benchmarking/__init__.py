"""`stepscope.benchmark`: times a function, or several side by side, and checks their answers."""
