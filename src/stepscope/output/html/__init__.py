"""The report: one HTML file that holds its data, its script and its style.

`page.py` puts it together from the files of `views/`, one for each tab, and `view.py` says what a view is given.
The script in `assets/` is built from `web/src`. This package may import `output.text`, whose sentences it shares.
"""
