"""Linear algebra where OpInfo's samples do not go: hard matrices, other types, errors."""

import math

import pytest
import torch
from torch import linalg
from torch.testing import assert_close

import xlapy
from xlapy.errors import CheckError

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def compiled(function, backend="cpu:threads=1", **settings):
    options = {"backend": backend, "fallback": False}
    return torch.compile(function, backend="xlapy", options=options, fullgraph=True, **settings)


def hard_matrices(rows, columns, dtype):
    """Rank-deficient, graded, with repeated singular values, huge and tiny."""
    usual, eye = torch.randn(rows, columns, dtype=dtype), torch.eye(rows, columns, dtype=dtype)
    u, _, vh = linalg.svd(usual, full_matrices=False)
    graded = usual * torch.logspace(0, -30, columns)
    kinds = usual, usual[:, :2] @ usual[:2], eye * 0, eye * 0 + 1, eye.flip(0), u @ vh, graded
    return torch.stack([*kinds, graded.flip(1), usual.triu(1), usual * 1e30, usual * 1e-30])


def assert_near(actual, expected, scale=1):
    assert actual.shape == expected.shape
    assert ((actual - expected).abs() <= 50 * torch.finfo(actual.dtype).eps * scale).all()


def assert_orthonormal(columns):
    gram = columns.mH @ columns
    assert_near(gram, torch.eye(gram.shape[-1]).expand(gram.shape))


@pytest.mark.parametrize(
    ("rows", "columns", "dtype", "backend"),
    [
        (23, 23, torch.float32, "cpu"),
        (5, 12, torch.complex64, "reference"),
        (9, 6, torch.float64, "reference"),
    ],
    ids=str,
)
def test_svd_of_hard_matrices(rows, columns, dtype, backend):
    a, count = hard_matrices(rows, columns, dtype), min(rows, columns)
    u, values, vh = compiled(lambda a: linalg.svd(a), backend)(a)
    expected = linalg.svdvals(a.to(torch.complex128))
    assert_near(values, expected, expected[:, :1])
    assert_near(u[..., :count] * values[:, None] @ vh[:, :count], a, expected[:, :1, None])
    assert_orthonormal(u)
    assert_orthonormal(vh)


def test_eigh_of_hard_matrices():
    a = hard_matrices(15, 15, torch.float32)
    a = a + a.mT
    values, vectors = compiled(lambda a: linalg.eigh(a))(a)
    expected = linalg.eigvalsh(a.double())
    scale = expected.abs().amax(-1, keepdim=True)
    assert_near(values, expected, scale)
    assert_near(vectors * values[:, None] @ vectors.mT, a, scale[:, None])
    assert_orthonormal(vectors)


def test_an_infinity_spoils_only_its_own_matrix_and_nan_raises():
    a, run = torch.randn(2, 4, 3), compiled(lambda a: linalg.svdvals(a))
    a[0, 1, 1] = math.inf
    assert run(a)[0].isnan().all()
    assert_close(run(a)[1], linalg.svdvals(a[1]))
    with pytest.raises(CheckError, match="must not hold NaN"):
        run(a * 0)


def test_complex_double_precision():
    def function(a, b, positive, packed, pivots, reflectors, factors):
        return (
            linalg.solve(a, b),
            linalg.slogdet(a),
            linalg.lu(b),
            linalg.lu_solve(packed, pivots, b.mT, left=False),
            linalg.lu_solve(packed, pivots, b, adjoint=True),
            torch.cholesky_inverse(linalg.cholesky(positive, upper=True), upper=True),
            linalg.qr(b, "complete"),
            torch.ormqr(reflectors, factors, a, left=False),
            linalg.pinv(b),
            linalg.pinv(a, hermitian=True),
            linalg.matrix_exp(a),
            torch.fft.irfft2(a, s=(3, 9), dim=(2, 0), norm="ortho"),
        )

    a, b = (torch.randn(2, 5, columns, dtype=torch.complex128) for columns in (5, 3))
    given = a, b, a @ a.mH, *linalg.lu_factor(a), *torch.geqrf(b)
    assert_close(compiled(function, "reference")(*given), function(*given), rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize(("dtype", "hermitian"), [(torch.float64, False), (torch.complex128, True)])
def test_ldl_of_indefinite_matrices_has_lapacks_pivots(dtype, hermitian):
    def function(a, b):
        packed, pivots, info = linalg.ldl_factor_ex(a, hermitian=hermitian)
        return packed, pivots, info, linalg.ldl_solve(packed, pivots, b, hermitian=hermitian)

    a, b = torch.randn(20, 7, 7, dtype=dtype), torch.randn(20, 7, 2, dtype=dtype)
    expected = function(a, b)
    assert (expected[1] < 0).any()
    assert_close(compiled(function, "reference")(a, b), expected)


def test_matrix_exp_of_small_large_and_infinite_matrices():
    turn, eye = torch.tensor([[0.0, 1], [-1, 0]]), torch.eye(2)
    a = torch.stack([eye * 0, turn * 1e-20, turn * 20, turn - 30 * eye, turn.triu() * 1e30])
    actual = compiled(lambda a: linalg.matrix_exp(a), "reference")(torch.cat([a, a[2:3] / 0]))
    assert_close(actual[:-1], linalg.matrix_exp(a.double()).float(), rtol=1e-4, atol=0)
    assert actual[-1].isnan().all()


def test_info_names_the_first_pivot_that_fails():
    def function(a):
        return linalg.cholesky_ex(a).info, linalg.inv_ex(a).info, linalg.det(a), linalg.slogdet(a)

    entries = [[1, 2, 3], [-1, 2, 3], [1, 0, 3], [1, 2, 0], [1, -2, 0], [4, 2, -3]]
    a = torch.tensor(entries).float().diag_embed()
    assert_close(compiled(function)(a), function(a))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: linalg.inv(a), "linalg.inv: the matrix is singular.* got 2"),
        (lambda a: linalg.cholesky(a), "not positive-definite.* got 2"),
        (lambda a: torch.lu_unpack(a, a[0].int() * 4), "a pivot must be.* got 4"),
        (lambda a: linalg.eigvalsh(a / 0), "must be finite"),
        (lambda a: torch.histc(a / 0), "must be finite"),
    ],
)
def test_what_eager_refuses_raises(function, message):
    with pytest.raises(RuntimeError):
        function(torch.ones(3, 3))
    with pytest.raises(CheckError, match=message):
        compiled(function, "reference")(torch.ones(3, 3))


def test_an_exported_program_checks_its_matrix():
    class Inverse(torch.nn.Module):
        def forward(self, a):
            return linalg.inv(a)

    run = xlapy.compile(torch.export.export(Inverse(), (torch.eye(2),)), "reference")
    assert run(torch.eye(2).numpy() * 4)[0].numpy().tolist() == [[0.25, 0], [0, 0.25]]
    with pytest.raises(CheckError, match="singular"):
        run(torch.ones(2, 2).numpy())


def test_sizes_that_vary():
    def function(a, x):
        return (
            linalg.solve(a, a[..., 0] + 1),
            linalg.svdvals(a),
            torch.fft.rfft(x),
            torch.cdist(x, x + 1, 3),
            torch.pdist(x),
            torch.histc(x, 5),
        )

    run = compiled(function, dynamic=True)
    for count in (5, 6, 7):
        given = torch.randn(count, 3, 3) + 4 * torch.eye(3), torch.randn(count + 6, 4)
        assert_close(run(*given), function(*given))


def test_histograms_of_values_on_edges_and_of_one_value():
    def function(x, same):
        return (
            torch.histc(x, 10, 0, 1),
            torch.histogram(x, 10, range=(0, 1), density=True),
            torch.histc(same, 4),
            torch.histc(same * 1e10, 4),
            torch.histogram(same, 4),
        )

    given = torch.tensor([*torch.arange(-1, 12) / 10, math.nan, math.inf]), torch.ones(3)
    assert_close(compiled(function)(*given), function(*given))
