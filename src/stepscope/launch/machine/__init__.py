"""The machine's counters beside a job. `sampling` reads them in a process of its own, and `readings` is their file."""
