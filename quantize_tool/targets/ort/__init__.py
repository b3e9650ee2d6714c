"""The `ort` target: Linear layers of 4 bits or fewer run as onnxruntime's own MatMulNBits.

The nodes hold the same packed arrays as in a portable file. Only their function differs: it repacks
the codes to four bits, which onnxruntime folds at load, and never makes a float weight.
"""
