"""`stepscope doctor`: whether recording works on this machine."""
