"""What follows from a recording: nesting, links, phases, steps."""
