"""Results as text, JSON and CSV, and tables as other tools' files. Nothing is computed here."""
