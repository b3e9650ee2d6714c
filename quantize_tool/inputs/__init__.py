"""Model files and data files, turned into modules and batches."""

from quantize_tool.inputs.class_list import class_file, read_classes
from quantize_tool.inputs.datasets.labels import for_scoring, map_labels
from quantize_tool.inputs.datasets.loading import load_data
from quantize_tool.inputs.datasets.objects import data_from
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData, Split
from quantize_tool.inputs.models.loading import build_architecture, load_model
from quantize_tool.inputs.models.objects import loaded_from
from quantize_tool.inputs.models.sentence_head import SentenceHead
from quantize_tool.inputs.models.source import LoadedModel, ModelSource, parse_model_arguments
from quantize_tool.inputs.options import options_for
from quantize_tool.inputs.preprocessing import ImagePreprocessing, merge_preprocessing
from quantize_tool.inputs.trust import vetted_source

__all__ = [
    "DataOptions",
    "ImagePreprocessing",
    "LoadedData",
    "LoadedModel",
    "ModelSource",
    "SentenceHead",
    "Split",
    "build_architecture",
    "class_file",
    "data_from",
    "for_scoring",
    "load_data",
    "load_model",
    "loaded_from",
    "map_labels",
    "merge_preprocessing",
    "options_for",
    "parse_model_arguments",
    "read_classes",
    "vetted_source",
]
