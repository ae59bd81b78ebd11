"""The code blocks of docs/workers.md, in the real frameworks."""

import sys

import pytest
from manual import code
from toolchains import HERE, SPRING, java, run
from warehouse import Warehouse


def command(framework, directory):
    block = code("workers.md", framework)
    if framework != "Spring":
        return [sys.executable, HERE / f"python/with_{framework.lower()}.py", block]
    source = directory / "WithSpring.java"
    source.write_text((HERE / "java/WithSpring.java").read_text().replace("// handleNext", block))
    return java(source, SPRING)


@pytest.mark.parametrize("framework", ["Django", "SQLAlchemy", "Spring"])
def test_block_commits_a_change_with_its_event_and_reports_errors(world, framework):
    warehouse = Warehouse(world)
    warehouse.order("own-error", "SKU-90", -3)
    warehouse.order("EVT-47", "SKU-47", 7)
    warehouse.order("database-error", "SKU-47", 40)
    run(world, command(framework, world.directory))

    assert warehouse.message("EVT-47", "state") == "done"
    assert "negative units" in warehouse.message("own-error", "reason")
    assert "stock_units_check" in warehouse.message("database-error", "reason")
    assert warehouse.stock() == {"SKU-47": 12, "SKU-90": 5}
    assert warehouse.published_json() == [{"sku": "SKU-47", "units": 7}]
