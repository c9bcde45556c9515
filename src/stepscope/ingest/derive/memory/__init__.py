"""Turns allocations and frees into blocks of memory, their owners, and the bytes in use over time.

Start at `usage`. It takes each allocation's cause from `origins`, and pairs allocations with frees in `blocks`. This
package may import `attribution` and the loose modules of `derive`.
"""
