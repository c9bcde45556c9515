"""Reads the traces of torch.profiler (Kineto), in every layout since 2021. Start at `trace`.

`stream` cuts the file into blocks, `batch` decodes a block's `events` into arrays, perhaps in a worker process, and
`columns` gathers the batches into a recording. `repair` mends invalid JSON. The only other format that this package
imports is `chrome_trace`.
"""
