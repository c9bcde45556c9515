"""The report: what each view shows, within a budget, and the page that holds it."""
