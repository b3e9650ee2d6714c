"""Convert, train a step, export and validate well-known architectures. See docs/benchmarks.md."""
