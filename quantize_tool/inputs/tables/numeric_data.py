"""A table as the input of a model that takes numbers."""

import math
from dataclasses import replace

from quantize_tool.inputs.datasets.arrays import rows_from_arrays
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData
from quantize_tool.inputs.messages import elide
from quantize_tool.inputs.tables import roles
from quantize_tool.inputs.tables.numbers import read_numbers
from quantize_tool.inputs.tables.sequences import lengths_differ, sequence_data
from quantize_tool.inputs.tables.table import Column, Table
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option


def argument_columns(table: Table, options: DataOptions) -> dict[str, Column]:
    """The columns named after the arguments of `forward`, if those are the whole input."""
    columns = {column.name: column for column in table.columns}
    names = [name for name in options.input_names if name in columns]
    required = options.input_names[: options.required_inputs]
    if not required or not set(required) <= set(names):
        return {}
    if len(required) == 1 and not columns[required[0]].holds_lists:
        return {}
    return {n: columns[n] for n in names if n in required or n.lower() not in roles.LABEL_NAMES}


def numeric_data(table: Table, options: DataOptions) -> LoadedData:
    labels = roles.named_labels(table, options)
    column_names = None
    if arguments := argument_columns(table, options):
        groups = {name: [column] for name, column in arguments.items()}
        is_input = any(label in arguments.values() for label in labels)
        labels = [] if is_input or options.label_column == "none" else labels
        if unused := [each for each in table.columns if each not in (*arguments.values(), *labels)]:
            table.notify(f"{table.path}: left out {elide(unused)}, which the model does not take.")
        if lengths_differ(table, list(arguments.values())):
            return sequence_data(table, arguments, labels, options)
    else:
        features, labels = _features_and_labels(table, labels, options)
        groups, options = {"x": features}, replace(options, input_names=("x",))
        keys = tuple(column.key for column in features if column.key)
        column_names = keys if len(set(keys)) == len(features) else None
    if labels and not roles.are_class_names(labels, options):
        groups["labels"] = labels
    arrays = dict(zip(groups, read_numbers(table, list(groups.values())), strict=True))
    class_names = None
    if roles.are_class_names(labels, options):
        indices, class_names = roles.read_class_names(table, labels[0], options)
        arrays["labels"], options = indices.numpy(), replace(options, are_classes_given=False)
    elif len(labels) == 1 and not labels[0].holds_lists:
        arrays["labels"] = arrays["labels"][:, 0]
    loaded = rows_from_arrays(arrays, options, str(table.path), table.notify)
    return replace(loaded, class_names=class_names, column_names=column_names)


def _features_and_labels(
    table: Table, labels: list[Column], options: DataOptions
) -> tuple[list[Column], list[Column]]:
    path, notify = table.path, table.notify
    if options.text_column:
        raise InputError(
            f"{Option('text_column')} needs a model with a tokenizer, such as hf:NAME."
        )
    features = [column for column in table.columns if column not in labels]
    if row_numbers := [column for column in features if column.key in roles.ROW_NUMBER_NAMES]:
        notify(f"{path}: left out {elide(row_numbers)}, taken to number the rows.")
        features = [column for column in features if column not in row_numbers]
    wanted = math.prod(options.sample_shape) if options.sample_shape else None
    earlier = options.column_names or ()
    if not set(earlier) <= {column.key for column in features}:
        earlier = ()
    candidates = [column for column in features if column.key not in earlier]
    has_spare = len(features) > 1 and _width(features) != (wanted or options.features)
    if roles.is_unlabelled(table, labels, options):
        labels = []
    elif not labels and has_spare and candidates:
        labels = [_unnamed_label(candidates, table)]
        features.remove(labels[0])
        notify(f"{path}: took {labels[0]} as the label ({Option('label_column')} chooses another).")
    numeric = [column for column in features if not column.holds_words]
    if labels and numeric != features and _width(numeric) == (wanted or options.features):
        remarks = elide(column for column in features if column.holds_words)
        notify(f"{path}: left out the text of {remarks}, as the numbers are all the model takes.")
        features = numeric
    if earlier and set(earlier) <= {column.key for column in features}:
        if extra := [column for column in features if column.key not in earlier]:
            notify(f"{path}: left out {elide(extra)}, which the first table lacks.")
        features = [next(each for each in features if each.key == key) for key in earlier]
    if not features:
        raise InputError(f"{path} has no column besides the label. Check its delimiter.")
    # A lone column of lists may have more axes, and is checked against the model later.
    is_array = len(features) == 1 and features[0].holds_lists
    if wanted and _width(features) != wanted and not (options.integer_input or is_array):
        raise InputError(
            f"{path} has {_width(features)} input column(s) ({elide(features)}), but the model "
            f"takes {wanted} values. Remove the extra columns, or set {Option('label_column')}."
        )
    notify(f"{path}: the {len(features)} input(s), in order, are {elide(features)}.")
    return features, labels


def _width(columns: list[Column]) -> int:
    return sum(len(column.sample[0]) if column.holds_lists else 1 for column in columns)


def _unnamed_label(columns: list[Column], table: Table) -> Column:
    """The only column of words, or else the last."""
    words = [c for c in columns if c.holds_words and any(map(str.isalpha, c.sample[0].as_py()))]
    label = words[0] if len(words) == 1 else columns[-1]
    if label.holds_words or label.holds_numbers:
        (cells,) = table.texts([label])  # Not the sample: a table is often sorted by its label.
        distinct, rows = len(cells.unique()), len(cells)
        if rows > 10 and (distinct == 1 or (label in words and distinct > rows / 2)):
            raise InputError(
                f"Cannot tell which column of {table.path} is the label: {label} does not look "
                f"like one. Add {Option('label_column', 'NAME')}, NUMBER or none. Text needs a "
                "model with a tokenizer."
            )
    return label
