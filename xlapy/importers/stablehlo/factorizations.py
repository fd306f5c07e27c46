"""XLA's custom calls for QR and Hermitian eigenproblems, as composites that any backend can run."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.importers.stablehlo.site import Converted, Converter, Site
from xlapy.importers.tracing.factorizations import q_columns, qr
from xlapy.importers.tracing.jacobi import eigh
from xlapy.importers.tracing.tensor import Tensor, composite
from xlapy.ir import Kind, TupleType, Value, ops


def householder_product(packed: Tensor, factors: Tensor) -> list[Tensor]:
    return [q_columns(packed, factors, packed.shape[-1])]


def _check_matrices(site: Site, a: Value) -> None:
    fits = a.type.rank >= 2 and a.element.kind in Kind.INEXACT
    site.require(fits, f"it takes float or complex matrices, not {a.type}")


def _as_declared(site: Site, results: Sequence[Value]) -> Converted:
    """TensorFlow wraps several results in a tuple."""
    is_tuple = isinstance(site.declared, TupleType)
    return site.build.apply(ops.Tuple(), *results) if is_tuple else results


def _qr(site: Site, a: Value) -> Converted:
    _check_matrices(site, a)
    return _as_declared(site, composite(site.build, "xla.qr", qr, a))


def _householder_product(site: Site, a: Value, factors: Value) -> Converted:
    _check_matrices(site, a)
    *batch, rows, columns = a.shape
    alike = factors.type.rank and list(factors.shape[:-1]) == batch and factors.element == a.element
    fits = bool(alike) and factors.shape[-1] <= columns <= rows
    site.require(fits, f"{a.type} cannot hold the reflections of {factors.type}")
    return composite(site.build, "xla.householder_product", householder_product, a, factors)


def _eigh(site: Site, a: Value) -> Converted:
    """The configuration is `lower,sort,sweeps,tolerance`. We sort and converge in any case."""
    _check_matrices(site, a)
    site.require(a.shape[-1] == a.shape[-2], f"it takes square matrices, not {a.type}")
    lower = not site.get("backend_config", str, "").startswith("0")
    return _as_declared(site, composite(site.build, "xla.eigh", eigh, a, lower=lower))


TARGETS: dict[str, Converter] = {
    "Eigh": _eigh,
    "ProductOfElementaryHouseholderReflectors": _householder_product,
    "Qr": _qr,
}
