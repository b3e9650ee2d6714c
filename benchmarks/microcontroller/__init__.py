"""The `c` target on an emulated Cortex-M4, and under the sanitizers."""
