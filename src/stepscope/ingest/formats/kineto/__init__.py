"""torch.profiler (Kineto) traces, 2021 to today."""
