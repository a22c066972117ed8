"""Every route of the matrix products against float64, whatever CPU runs the test."""

import pytest
import torch

from syncline.models.layers import products


@pytest.mark.parametrize("onednn", [False, True] if torch.backends.mkldnn.is_available() else [False])
@pytest.mark.parametrize("rows", [0, 1, 3, 16, 17, 300])
def test_products_of_dense_transposed_and_sliced_rows(rows, onednn, monkeypatch):
    monkeypatch.setattr(products, "_PREFERS_ONEDNN", onednn)
    monkeypatch.setattr(products, "_BLOCK_ROWS", 1000 if rows % 2 else 4096)
    weight, grad = torch.randn(2051, 40), torch.randn(rows, 2051)
    total = torch.zeros(weight.shape, dtype=torch.float64)
    for inputs in (torch.randn(rows, 40), torch.randn(40, rows).T, torch.randn(rows, 50)[:, 3:43]):
        products.add_product(weight, grad, inputs)
        total += grad.double().T @ inputs.double()
        for found, expected in [
            (products.product(inputs, weight), inputs.double() @ weight.double().T),
            (products.input_gradient(grad, weight), grad.double() @ weight.double()),
            (weight.grad, total),
        ]:
            torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-3)
