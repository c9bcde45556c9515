"""What an operator must compute and move, worked out from its recorded arguments.

Start at `model`, which says what a formula is. `formulas/` has the built-in ones, `user` registers a user's own, and
`evaluation` applies them. This package is loaded inside the job, so it imports only the standard library.
"""
