"""The means in transformers' norms, by the Triton kernel."""

import pytest
import torch


@pytest.mark.parametrize("width", [1, 48, 1000])
def test_a_mean_is_right_and_has_the_same_bits_beside_any_rows(device, width):
    from specfleet_workers.engine.backends.cuda.means import row_means

    x = torch.randn(2, 150, width, generator=torch.Generator().manual_seed(0)).to(device)
    means = row_means(x)
    torch.testing.assert_close(means, x.double().mean(-1, keepdim=True).float())
    assert torch.equal(row_means(x[1, 149]), means[1, 149])
    assert torch.equal(row_means(x[:, 3]), means[:, 3])
    assert row_means(x[:, :0]).shape == (2, 0, 1)
