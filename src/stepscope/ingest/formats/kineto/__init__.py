"""Reads the traces of torch.profiler (Kineto), in every layout since 2021. Start at `trace`.

`stream` feeds the file to the `scanner`, which decodes the fields of `events` into batches, and `columns` gathers those
into a recording. `repair` mends what the scanner stops at. The only other format that this package imports is
`chrome_trace`.
"""
