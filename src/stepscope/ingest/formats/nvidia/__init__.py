"""Reads what NVIDIA's profilers write: Nsight Systems reports and databases, and nvprof databases."""
