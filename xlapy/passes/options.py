"""How a caller switches passes off and watches them."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Iterable
from typing import TypeAlias

from attrs import field, frozen

from xlapy.errors import XlapyError
from xlapy.ir import Function
from xlapy.passes.order import PASS_NAMES, PIPELINE

Pass: TypeAlias = Callable[[Function], Function]
#: One wrong letter in four.
_SLIP_SIMILARITY = 0.75
#: These often have nothing to do, so they are dumped only when they change the graph.
_RARE = (
    "hidden",
    "collectives",
    "tensors_only",
    "recognize_layers",
    "group_quantized",
    "declared_layout",
    "patterns",
    "lower",
    "sum_in_pieces",
    "recast_maxima",
)


def _possible_names(names: Iterable[str]) -> frozenset[str]:
    """A backend's own passes are known only when it compiles, but a slip in ours shows at once."""
    given = frozenset([names] if isinstance(names, str) else names)
    for name in sorted(given - PASS_NAMES.keys()):
        if any(name in order for order in PIPELINE.values()):
            raise XlapyError(f"the pass {name!r} cannot be switched off")
        near = difflib.get_close_matches(name, PASS_NAMES, cutoff=_SLIP_SIMILARITY)
        # `fuse2` and `unfuse` are more likely a vendor's than slips.
        if any(len(name) - 1 <= len(each) <= len(name) + 1 and each not in name for each in near):
            raise unknown_pass(name, PASS_NAMES)
    return given


def unknown_pass(name: str, known: Collection[str]) -> XlapyError:
    nearest = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return XlapyError(f"there is no pass named {name!r}.{hint} The passes are: {', '.join(known)}")


@frozen
class PassOptions:
    """`disabled` names passes to skip. `dump(name, function)` is called after each that runs."""

    disabled: frozenset[str] = field(default=frozenset(), converter=_possible_names)
    dump: Callable[[str, Function], object] | None = None

    def run(
        self, name: str, change: Callable[[Function], Function], function: Function
    ) -> Function:
        """Apply one pass, unless it is switched off."""
        if name in self.disabled:
            return function
        changed = change(function)
        if self.dump is not None and not (changed is function and name in _RARE):
            self.dump(name, changed)
        return changed

    def run_stage(self, stage: str, function: Function, **passes: Pass | None) -> Function:
        """Apply some passes of one stage of the pipeline, in the pipeline's order."""
        order = PIPELINE[stage]
        if strangers := passes.keys() - set(order):
            raise XlapyError(f"the stage {stage!r} has no pass {min(strangers)!r}: use `run`")
        # A pass that stands twice is run again only if another kind has changed the graph.
        settled: set[str] = set()
        for name in order:
            if (change := passes.get(name)) is not None and name not in settled:
                before, function = function, self.run(name, change, function)
                if function is not before and order.count(name) == 1:
                    settled.clear()
                settled.add(name)
        return function
