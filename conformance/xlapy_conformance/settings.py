"""What a run of the kit is asked to do."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from pathlib import Path

from attrs import frozen

from xlapy.backend.errors import suggest
from xlapy.errors import XlapyError
from xlapy.ir import BF16, BOOL, C64, ELEMENT_TYPES, F32, F64, I8, I32, I64, U8, U32, ElementType
from xlapy_conformance.strategies.generators import RECIPES

GROUPS = ("interface", "op", "idiom", "pair", "program", "model")
#: The types that get the most cases, and the ones that `quick` tries every op on.
MAIN_ELEMENTS = (F32, I32)
CORE_ELEMENTS = (*MAIN_ELEMENTS, BOOL, I8, I64, U8, U32, BF16, F64, C64)


@frozen
class Profile:
    #: Cases per op on a main element type and on any other, for elementwise ops and for the rest.
    elementwise_cases: tuple[int, int]
    structural_cases: tuple[int, int]
    #: How many element types outside the core each op is tried on, picked by the seed.
    rare_elements: int
    pair_elements: tuple[ElementType, ...]
    pair_cases: int
    program_checks: int
    model_cases: int
    property_examples: int
    #: Seconds after which no more checks start.
    time_limit: float | None = None


PROFILES = {
    "quick": Profile((2, 1), (12, 2), 1, MAIN_ELEMENTS, 1, 20, 1, 10),
    "full": Profile((7, 2), (30, 4), len(ELEMENT_TYPES), (F32, I32, U8, F64), 1, 60, 3, 40),
    "soak": Profile((20, 8), (60, 20), len(ELEMENT_TYPES), CORE_ELEMENTS, 5, 5000, 20, 200, 1200),
}


@frozen(kw_only=True)
class Settings:
    backend: str
    profile_name: str = "quick"
    seed: int = 0
    ops: tuple[str, ...] = ()
    elements: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    spec_only: bool = False
    #: Whether each case is compiled ahead of time, and run from C.
    bundle: bool = False
    #: As `xlapy aot --threads`.
    bundle_threads: int = 1
    #: Seconds that one case may take before the backend is taken to have hung.
    timeout: float = 60
    time_limit: float | None = None
    #: Seconds for the whole run, after which even a request in progress is stopped.
    budget: float | None = None
    #: Whether cases go many to a program: "yes", "no" or "auto".
    pack: str = "auto"
    #: Seconds that compiling one pack may take.
    compile_timeout: float = 600
    #: The file whose lock gives this run the board.
    lease: Path | None = None
    #: `XLAPY_CACHE` for a packed run. Any other compiles every case afresh.
    cache: str = "off"
    #: Where reproducers go.
    out: Path = Path("xlapy-findings")
    corpus: Path | None = None
    replay: tuple[Path, ...] = ()
    known_failures: Path | None = None
    update_known_failures: bool = False
    json: Path | None = None
    html: Path | None = None

    def __attrs_post_init__(self) -> None:
        _check_names("profile", [self.profile_name], PROFILES)
        _check_names("op", self.ops, RECIPES)
        _check_names("element type", self.elements, ELEMENT_TYPES)
        _check_names("group", self.groups, (*GROUPS, "corpus", "known"))
        _check_names("choice of packing", [self.pack], ("auto", "yes", "no"))
        for field in ("timeout", "time_limit", "budget", "compile_timeout"):
            name, seconds = field.replace("_", " "), getattr(self, field)
            if seconds is not None and not 0 < seconds <= 1e6:
                raise XlapyError(f"the {name} must be above 0 and at most 1,000,000 seconds")
        if self.bundle_threads != 1 and not (self.bundle and 1 < self.bundle_threads <= 256):
            raise XlapyError("the bundles' threads must be from 1 to 256, in a run through bundles")
        if self.bundle and self.pack == "yes":
            raise XlapyError("bundles are checked one case at a time, so they cannot be packed")
        if self.update_known_failures and self.known_failures is None:
            raise XlapyError("to update the known failures, name their file too")
        if self.corpus is not None and not self.corpus.is_dir():
            raise XlapyError(f"the corpus {self.corpus} is not a folder")
        if self.out.exists() and not self.out.is_dir():
            raise XlapyError(f"reproducers cannot go in {self.out}: it is not a folder")
        # Better now than after the run.
        for path in filter(None, (self.json, self.html, self.known_failures, self.lease)):
            if path.is_dir() or not path.parent.is_dir():
                raise XlapyError(f"{path} must be a file in a folder that exists")

    @property
    def profile(self) -> Profile:
        return PROFILES[self.profile_name]


def _check_names(what: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise XlapyError(f"unknown {what} {name!r}: {suggest(name, known)}")
