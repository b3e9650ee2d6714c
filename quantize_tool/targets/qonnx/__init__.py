"""The `qonnx` target: Quant and BipolarQuant nodes with fixed shapes, for FINN and hls4ml.

Every quantizer has a scale of one and no zero point, and real scales are nodes of their own: hls4ml
moves a quantizer's scale away from a shortcut that also reads it, and FINN takes no zero point.
"""
