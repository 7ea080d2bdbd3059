"""The loop that stands in for one batched call, where a stage cannot be batched."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from bridges.arrays import trees
from bridges.autodiff import ops
from bridges.autodiff.values import Value
from bridges.errors import UnsupportedOperationError
from bridges.models.passes import Pass
from bridges.models.seeds import seeds_from
from bridges.models.tracing.traces import static_key


def run_in_a_loop(
    function: Callable[[Pass, Any, Any], Any], run: Pass, keys: Sequence[Hashable], args: Any, kwargs: Any
) -> Any:
    """Run a model on each example in turn, all on the one tape, and stack the results."""
    leaves, inputs = trees.flatten((args, kwargs))
    columns = [_rows(run, leaf) if type(leaf) is Value else [leaf] * len(keys) for leaf in leaves]
    mapped = {
        weight: _rows(run, Value(run.values[weight], weight.arrays, run.stand_ins.get(weight)))
        for weight in run.mapped
    }
    state = [weight for weight in run.values if not weight.is_parameter]
    results = []
    for index, key in enumerate(keys):
        rows = {weight: rows[index] for weight, rows in mapped.items()}
        example = run.but(
            batch=None,
            mapped=frozenset(),
            values=run.values | {weight: row.array for weight, row in rows.items()},
            stand_ins={**run.stand_ins, **{weight: row.slot for weight, row in rows.items() if row.slot}},
            penalties=[],
            regularized=set(run.regularized),
            seeds=None if key is None else seeds_from(key),
        )
        y = function(example, *inputs.unflatten([column[index] for column in columns]))
        penalty = ops.add(run.tape, example.penalties) if example.penalties else None
        after = [Value(example.values[weight], weight.arrays) for weight in state]
        results.append(trees.flatten((y, penalty, after)))
    if any(structure != results[0][1] for _, structure in results):
        raise UnsupportedOperationError("under vmap, the model must give the same structure for each example")
    stacked = [_stack(run, column) for column in zip(*(leaves for leaves, _ in results))]
    y, penalty, after = results[0][1].unflatten(stacked)
    run.values.update({weight: value.array for weight, value in zip(state, after)})
    run.penalties += filter(None, [penalty])
    return y


def _rows(run: Pass, value: Value) -> list[Value]:
    rows = ops.unstack(run.tape, value)
    if value.mask is not None:
        for row, mask in zip(rows, ops.unstack(None, value.mask)):
            row.mask = mask
    return rows


def _stack(run: Pass, column: Sequence[Any]) -> Any:
    if type(column[0]) is not Value:
        if len(set(map(static_key, column))) > 1:
            raise UnsupportedOperationError(
                f"under vmap, an output that is no array must be the same for each example, but it is "
                f"{column[0]!r} only for some. Return it as an array"
            )
        return column[0]
    stacked = ops.stack(run.tape, column)
    if column[0].mask is not None:
        stacked.mask = ops.stack(None, [row.mask for row in column])
    return stacked
