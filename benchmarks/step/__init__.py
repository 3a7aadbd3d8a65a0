"""The workload and the contenders of `benchmarks.decode_step`."""
