"""The `c` target: a network as one C99 source and its header.

Each node of the LayerGraph becomes calls of the functions in operators/, on views of buffers
(`building`). Calls are then fused (`fusion`), buffers placed (`arena`) and all printed (`source`).
"""
