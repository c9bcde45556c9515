"""Reads Nsight Systems reports and databases, and nvprof databases. Start at `captures`.

`nsight` and `nvprof` hold each tool's queries, and hand the rows to `activity` (CUDA calls and device work) and `nvtx`
(ranges). This package imports no other format.
"""
