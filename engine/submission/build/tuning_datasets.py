"""The datasets that a class was tuned on. The class is rejected if one of them fails the gate."""

from engine.workspace.lineage_check import LineageCheck
from engine.workspace.name_resolution import SourceResolver
from ledger.sources import CONFIRMED_PREFIX, FITTED_PREFIX, get_input_digests, merge_inputs
from recipes.schema import PartRecipe


def get_tuning_digests(resolver: SourceResolver, lineage: LineageCheck, recipe: PartRecipe) -> dict[str, str]:
    """Return the lineage inputs for `fitted_on` and `confirmed_on`. Raise if the gate rejects a frame."""
    input_digests: dict[str, str] = {}
    for prefix, names in ((FITTED_PREFIX, recipe.fitted_on), (CONFIRMED_PREFIX, recipe.confirmed_on)):
        for name in names:
            dataset = resolver.resolve_dataset(name, recipe.location)
            lineage.require_source(dataset, recipe.location, "was tuned on")
            input_digests = merge_inputs(
                input_digests, {prefix + dataset.name: dataset.digest} | get_input_digests(dataset)
            )
    return input_digests
