import subprocess
import sys

import pytest

import nccl_tuner
from nccl_tuner import Action, Algorithm, Collective, InvalidInputError, Protocol, Workload
from nccl_tuner.bandwidth import algbw_from_time, bus_factor
from nccl_tuner.vocabulary import mask_of


def test_every_cell_of_the_grid_is_an_action():
    assert {(a.algorithm, a.protocol) for a in Action} == {(a, p) for a in Algorithm for p in Protocol} | {(None, None)}


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("DEFAULT", "default"),
        ("Ring/LL128", "ring/ll128"),
        ("CollNetChain/Simple", "collnet_chain/simple"),
        ("COLLNET_DIRECT/SIMPLE", "collnet_direct/simple"),
        ("CollNet/LL", "collnet_direct/ll"),
        ("NVLSTree/Simple", "nvls_tree/simple"),
    ],
)
def test_actions_take_nccls_spellings(spelling, name):
    assert Action(spelling) == name


@pytest.mark.parametrize("spelling", ["AllReduce", "all_reduce", "ALL-REDUCE"])
def test_collectives_take_nccls_spellings(spelling):
    assert Collective(spelling) is Collective.ALLREDUCE


@pytest.mark.parametrize("name", ["ring", "ring/", "ring/default", "ring/ll/ll", "", "rng/ll"])
def test_an_unknown_action_lists_the_known_ones(name):
    with pytest.raises(InvalidInputError, match=r"ring, tree.*ll128"):
        Action(name)


def test_the_safe_mask_has_no_ll128_and_has_tree_for_allreduce_alone():
    assert mask_of(Collective.ALLREDUCE) == ("default", "ring/ll", "ring/simple", "tree/ll", "tree/simple")
    assert mask_of(Collective.ALLGATHER) == ("default", "ring/ll", "ring/simple")


def test_a_mask_is_ordered_distinct_and_holds_default():
    assert mask_of(Collective.REDUCE, ["Tree/LL", "ring/ll", "tree/ll"]) == ("default", "ring/ll", "tree/ll")
    assert mask_of(Collective.REDUCE, []) == ("default",)


def test_bandwidths_follow_nccl_tests():
    assert algbw_from_time(10**9, 10**4) == 100
    assert [bus_factor(collective, 8) for collective in Collective] == [1.75, 0.875, 0.875, 1, 1]


def test_a_workloads_id_follows_every_field_but_not_the_fingerprints_order():
    assert Workload("a", 1, 2, {"x": "1", "y": "2"}).id == Workload("a", 1, 2, {"y": "2", "x": "1"}).id
    others = [("a", 1, 2), ("A", 1, 2), ("a", 2, 2), ("a", 1, 3), ("a", 1, 2, {"x": ""})]
    assert len({Workload(*fields).id for fields in others}) == len(others)


def test_importing_the_client_loads_no_heavy_stack():
    loaded = subprocess.check_output([sys.executable, "-c", "import sys, nccl_tuner; print(*sys.modules)"], text=True)
    assert "nccl_tuner.client" in loaded.split()
    assert not {"fastapi", "starlette", "uvicorn", "sqlalchemy", "sqlite3", "pydantic", "numpy"} & set(loaded.split())


def test_every_exported_error_is_a_tuner_error():
    errors = [getattr(nccl_tuner, name) for name in nccl_tuner.__all__ if name.endswith("Error")]
    assert len(errors) == 8
    assert all(issubclass(error, nccl_tuner.TunerError) for error in errors)
