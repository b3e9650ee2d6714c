"""The plan of a model that is fitted for the `qonnx` target."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from quantize_tool.capture.site import Site
from quantize_tool.graph.integer_inputs import INT6
from quantize_tool.graph.plan import Plan
from quantize_tool.schemes.layer_config import LayerConfig
from quantize_tool.schemes.presets import INT8, find_scheme
from quantize_tool.schemes.recipe import Recipe
from quantize_tool.targets.adjusting import some_names


def with_fixed_ranges(
    sites: Mapping[str, Site], plan: Plan, recipe: Recipe, note: Callable[[str], None]
) -> dict[str, LayerConfig]:
    """`plan`, with int6 in place of each int8 input of a Linear that the user did not ask for.

    That int8 takes each row's range at run time, which a circuit cannot do. int6 has a fixed one.
    """
    asked = {recipe.activations or find_scheme(recipe.scheme).activations}
    asked |= {table.get("activations", "") for table in recipe.layers.values()}
    names = [
        name
        for name, config in plan.items()
        if INT8 not in asked and config.activations == INT8
        if any(layout.axis == -1 for layout in sites[name].input_layouts.values())
    ]
    if names:
        note(f"The input of {some_names(names)} is int6, whose range is fixed, as a circuit needs.")
    return dict(plan) | {name: replace(plan[name], activations=INT6) for name in names}
