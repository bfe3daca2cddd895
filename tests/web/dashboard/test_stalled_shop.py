"""A stalled order, as the shop and its dashboard's API show it."""

import shutil

from tests import test_shop_example
from tests.test_examples import EXAMPLES


def test_a_stalled_order_has_a_status_and_no_stage(tmp_path, monkeypatch):
    orders = shutil.copytree(EXAMPLES / "shop", tmp_path / "buggy" / "shop") / "orders.py"
    orders.write_text(orders.read_text().replace("order.price", "order.cost"))
    monkeypatch.setattr(test_shop_example, "EXAMPLES", tmp_path / "buggy")
    with test_shop_example.serving(tmp_path) as shop:
        shop.place("stuck")
        shop.wait_until("stuck", {"status": "stalled", "stage": None})
        assert "cost" in shop.send("GET", "/aion/api/runs/order-stuck").json()["reason"]
