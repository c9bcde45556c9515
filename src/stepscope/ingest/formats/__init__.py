"""The importers: one module or package for each format, which turns a file into a `Recording` and derives nothing.

`registry` lists them, except for `run`, which reads stepscope's own run folders. `chrome_trace` holds what the two
JSON trace formats share. Importers may import each other, `files`, `recording`, `workers`, `store` and `contract`.
"""
