"""The command line. It parses arguments and prints, and may import any package.

`main` lists the commands. Each command imports what it needs only when it runs, so that `--help` is instant.
"""
