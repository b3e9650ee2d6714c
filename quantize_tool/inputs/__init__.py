"""Model files and data files, turned into modules and batches."""

from quantize_tool.inputs.datasets.labels import conform_labels
from quantize_tool.inputs.datasets.loading import load_data
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData, Split
from quantize_tool.inputs.models.loading import build_architecture, load_model
from quantize_tool.inputs.models.source import LoadedModel, ModelSource, parse_model_arguments
from quantize_tool.inputs.preprocessing import ImagePreprocessing, merge_preprocessing
from quantize_tool.inputs.trust import vetted_source

__all__ = [
    "DataOptions",
    "ImagePreprocessing",
    "LoadedData",
    "LoadedModel",
    "ModelSource",
    "Split",
    "build_architecture",
    "conform_labels",
    "load_data",
    "load_model",
    "merge_preprocessing",
    "parse_model_arguments",
    "vetted_source",
]
