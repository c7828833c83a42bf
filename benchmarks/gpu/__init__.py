"""The GPU measurements that benchmarks/gpu.sh runs."""
