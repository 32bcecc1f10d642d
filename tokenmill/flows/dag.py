"""The build, on one screen. Prefect and `--direct` both run this, each with a runner of its own.

plan ─┬─ tokenize A ─ measure A ─┬─ select ─┬─ pack train ─┬─ publish
      └─ tokenize B ─ measure B ─┘    │     └─ pack val  ──┘
          ▲                           │
          └──── a source fell short ──┘

With `after` or `splits_from`, `recall` follows `plan`, and `carry` takes the place of `pack val`.
"""

from collections.abc import Callable

from tokenmill.filters import columns_for
from tokenmill.mixing.supply import Shortfall, SourceParts
from tokenmill.plan.plan import Plan
from tokenmill.run import steps
from tokenmill.run.resources import Resources
from tokenmill.run.runner import Runner
from tokenmill.run.status import Result


def run_build(run: Runner, planner: Callable[[], Plan]) -> Result:
    plan = run.one(steps.plan, planner)
    if plan.current:
        return Result.of_current(plan)

    history = run.one(steps.recall, plan) if plan.splits_from else None
    with Resources(plan) as resources:
        parts: dict[str, SourceParts] = {}
        shortfall: Shortfall | None = None
        while True:
            sources = shortfall.sources if shortfall else plan.sources
            parts |= run.each(steps.tokenize, {name: (resources, plan, name, history, shortfall) for name in sources})
            measured = [name for name in sources if columns_for(plan, name)]
            parts |= run.each(steps.measure, {name: (resources, plan, parts[name]) for name in measured})

            layout = run.one(steps.select, resources, plan, history, dict(parts))
            if isinstance(layout, Shortfall):
                shortfall = layout
                continue

            packed = run.each(steps.pack, {split: (resources, plan, layout, split) for split in layout.splits})
            shortfall = next((each for each in packed.values() if isinstance(each, Shortfall)), None)
            if shortfall is None:
                carried = plan.splits_from.held_out if plan.splits_from else []
                packed |= run.each(steps.carry, {split: (resources, plan, split) for split in carried})
                return run.one(steps.publish, resources, plan, layout, packed)
