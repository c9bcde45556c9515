"""What the program inside the job and the program outside it agree on.

It has the run folder's layout, the errors, the list of warnings, the criteria that both sides judge by, and how figures
are written. The job loads it, so it imports only the standard library.
"""

__version__ = "0.1.0"
