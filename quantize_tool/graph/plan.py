"""Decide each layer's precision from a recipe and the layer's place in the graph."""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from quantize_tool.capture.capture import Capture
from quantize_tool.capture.operators import OPTIONAL_KINDS
from quantize_tool.capture.site import Site
from quantize_tool.graph.integer_inputs import eight_bit_input, six_bits_where_faster
from quantize_tool.schemes.layer_config import LayerConfig
from quantize_tool.schemes.presets import FLOAT, INT8, find_scheme, is_coarse
from quantize_tool.schemes.recipe import Recipe
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_SHORTCUT = "8-bit input on a shortcut"


#: By site name. A site that is absent is in float and is no layer, like a layer scale.
Plan = Mapping[str, LayerConfig]


def make_plan(captured: Capture, recipe: Recipe) -> dict[str, LayerConfig]:
    sites = captured.sites
    plan = {
        name: _default_choice(site, recipe, captured)
        for name, site in sites.items()
        if site.kind not in OPTIONAL_KINDS
    }
    for pattern, table in recipe.layers.items():
        matched = [site for site in sites.values() if _matches(site, pattern, table, sites)]
        if not matched and not any(_names(name, pattern) for name in captured.left_alone):
            close = difflib.get_close_matches(pattern, plan, 3, cutoff=0.3) or list(plan)[:3]
            raise InputError(
                f"The pattern '{pattern}' matches no layer. Layers have names like "
                f"{', '.join(close)}; `quantize-tool inspect` lists them."
            )
        for site in matched:
            choice = plan.get(site.name) or LayerConfig(table["weights"])
            if "weights" in table:
                weights = table["weights"]
                kept = weights in (FLOAT, INT8) and weights != recipe.scheme
                if weights != choice.scheme:
                    reason = f"kept by '{pattern}'" if kept else f"chosen by '{pattern}'"
                    choice = LayerConfig(
                        weights, _activations(site, recipe, weights, captured), reason
                    )
                choice = replace(choice, pinned=True)
            if "activations" in table and site.input_layouts:
                choice = replace(choice, activations=table["activations"])
            if choice.scheme == FLOAT and choice.activations != FLOAT:
                raise InputError(
                    f"Layer {site.name} has float weights but {choice.activations} activations. "
                    "Give it int8 weights, or float activations."
                )
            plan[site.name] = choice
    if all(choice.scheme == FLOAT for choice in plan.values()):
        cause = "Every layer is kept in float" if plan else "It has no convolution or linear layer"
        raise InputError(
            f"The model has nothing to quantize. {cause}; check the model and any "
            f"{Option('keep')} pattern."
        )
    return {name: plan[name] for name in sites if name in plan}


def with_tables(plan: Plan, sites: Mapping[str, Site], recipe: Recipe) -> Plan:
    """The plan with the tables that are no layer's weight, but for those that a pattern covers."""
    return {
        name: plan.get(name) or LayerConfig(INT8)
        for name, site in sites.items()
        if name in plan
        or (site.kind == "table" and not any(_names(name, pattern) for pattern in recipe.layers))
    }


def open_activations(plan: Plan, sites: Mapping[str, Site], recipe: Recipe) -> list[str]:
    """The quantized layers whose activations no pattern of the recipe names."""
    tables = {pattern: table for pattern, table in recipe.layers.items() if "activations" in table}
    return [
        name
        for name, config in plan.items()
        if config.scheme != FLOAT and config.activations == FLOAT
        if not any(_matches(sites[name], *entry, sites) for entry in tables.items())
    ]


def coded_sites(plan: Plan) -> list[str]:
    """The layers that are fitted for bits."""
    return [name for name, config in plan.items() if config.error]


def recipe_of(plan: Plan, recipe: Recipe) -> Recipe:
    """A recipe that spells out the plan, layer by layer."""
    layers = {n: {"weights": c.scheme, "activations": c.activations} for n, c in plan.items()}
    return replace(recipe, layers=layers)


def _names(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _matches(site: Site, pattern: str, table: Mapping[str, str], sites: Mapping[str, Site]) -> bool:
    if site.kind in OPTIONAL_KINDS:
        # A glob must not sweep up layer scales and hand-written normalisation gains.
        by_glob = site.owner_class.endswith("Hadamard") and _names(site.name, pattern)
        return "weights" in table and (pattern in site.aliases or by_glob)
    if pattern in sites:
        return pattern in site.aliases
    return any(_names(alias, pattern) for alias in site.aliases)


def _activations(site: Site, recipe: Recipe, weights: str, captured: Capture) -> str:
    """The first layer and kept layers have 8-bit inputs at most."""
    if weights == FLOAT or not site.input_layouts:
        return FLOAT
    is_kept = weights == INT8 and recipe.scheme != INT8
    wanted = recipe.activations or find_scheme(recipe.scheme if is_kept else weights).activations
    if is_kept or site.is_first:
        return eight_bit_input(site, wanted)
    return six_bits_where_faster(site, captured, weights, wanted)


def _default_choice(site: Site, recipe: Recipe, captured: Capture) -> LayerConfig:
    if site.is_fixed:
        return LayerConfig(INT8 if site.fits_int8 else FLOAT, reason="fixed table", pinned=True)
    if own := captured.own_quantizers.get(site.parameter):
        return LayerConfig(own.scheme, reason="a quantize_tool.nn layer", pinned=True)
    if not recipe.quantize_all and recipe.scheme != INT8:
        if site.is_positional:
            return LayerConfig(INT8, reason="position table")
        if site.kind != "embedding" and (site.is_first or site.is_last):
            reason = "first layer" if site.is_first else "last layer"
            return LayerConfig(INT8, _activations(site, recipe, INT8, captured), reason)
    activations = _activations(site, recipe, recipe.scheme, captured)
    if site.is_shortcut and is_coarse(activations) and not recipe.quantize_all:
        # Coarse levels here would cut the only path that carries precise values past the block.
        return LayerConfig(recipe.scheme, INT8, _SHORTCUT)
    return LayerConfig(recipe.scheme, activations)
