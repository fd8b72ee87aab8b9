import copy
import json
import pickle
from dataclasses import FrozenInstanceError
from datetime import datetime, timedelta
from enum import Enum
from types import NoneType, UnionType
from typing import get_args, get_origin, get_type_hints

import pytest

from nccl_tuner import Action, Collective, Decision, Outcome, Time, replies
from tests.support import MIB, http

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}


@pytest.fixture
def taught(client, workload):
    times = {"default": 100.0, "ring/simple": 60.0}
    sweep = [Time("allreduce", MIB, action, us + run, str(run)) for action, us in times.items() for run in range(3)]
    (result,) = client.teach({workload: sweep})
    return result


def test_every_reply_has_typed_attributes(client, workload, taught):
    assert (taught.id, taught.new) == (workload.id, 6)
    (size,) = client.inspect(workload).sizes
    assert size.collective is Collective.ALLREDUCE
    assert size.leader is client.export(workload.name).rows[0].action is Action.RING_SIMPLE
    assert size.gain.low < size.gain.estimate < size.gain.high
    assert client.control("ban", workload, action="tree/ll").bans[0].action is Action.TREE_LL
    assert client.events(workload)[0].time.utcoffset() == timedelta(0)
    assert client.fleet().frozen is None

    client.reward(client.decide(workload, "allreduce", MIB).id, outcome="not_applied")
    assert client.lookup(workload)[0].outcome is next(client.history(workload)).outcome is Outcome.NOT_APPLIED
    assert client.set_policy(workload, "ucb1").policy.name == "ucb1"
    assert client.find(workload.name)[0].workload == workload
    assert client.reset(workload).decisions == 0
    assert client.delete(workload).id == workload.id


def test_a_reply_is_still_the_dict_that_was_sent(url, client, taught):
    sent = http("GET", f"{url}/v1/workloads/{taught.id}").json()
    detail = client.inspect(taught.id)
    assert detail == dict(detail) == {} | detail == sent
    assert (json.dumps(detail), repr(detail), list(detail)) == (json.dumps(sent), repr(sent), list(sent))
    assert type(detail["sizes"][0]["leader"]) is type(detail["since"]) is str
    assert ("gain" in detail, detail.get("absent", 1)) == (True, 1)
    for twin in (copy.deepcopy(detail), pickle.loads(pickle.dumps(detail))):
        assert (twin, twin.sizes[0].leader) == (sent, Action.RING_SIMPLE)


def test_attributes_are_read_only(taught):
    with pytest.raises(FrozenInstanceError):
        taught.new = 0
    with pytest.raises(FrozenInstanceError):
        del taught.new


@pytest.fixture(scope="module")
def openapi(url):
    return http("GET", f"{url}/openapi.json").json()


def resolved(schema, openapi):
    if "$ref" in schema:
        return openapi["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    return schema


def assert_agree(annotation, schema, openapi):
    schema = resolved(schema, openapi)
    if annotation is replies.Policy:
        assert all("name" in resolved(settings, openapi)["properties"] for settings in schema["oneOf"])
    elif get_origin(annotation) is UnionType:
        for member, option in zip(get_args(annotation), schema["anyOf"], strict=True):
            assert_agree(member, option, openapi)
    elif get_origin(annotation) is list:
        assert_agree(*get_args(annotation), schema["items"], openapi)
    elif get_origin(annotation) is dict:
        assert (schema["type"], "properties" in schema) == ("object", False)
    elif annotation in JSON_TYPES:
        assert (schema["type"], schema.get("enum"), schema.get("format")) == (JSON_TYPES[annotation], None, None)
    elif annotation is datetime:
        assert schema["format"] == "date-time"
    elif issubclass(annotation, Enum):
        assert schema["enum"] == [member.value for member in annotation]
    else:
        fields = get_type_hints(annotation)
        assert fields.keys() == schema["properties"].keys(), annotation
        for name, field in fields.items():
            assert_agree(field, schema["properties"][name], openapi)


@pytest.mark.parametrize(
    ("route", "field", "annotation"),
    [
        ("post /v1/decisions", "decisions", list[Decision]),
        ("get /v1/workloads", "workloads", list[replies.Summary]),
        ("put /v1/workloads", None, replies.Summary),
        ("get /v1/workloads/{workload_id}", None, replies.Detail),
        ("delete /v1/workloads/{workload_id}", None, replies.Summary),
        ("post /v1/workloads/{workload_id}/reset", None, replies.Summary),
        ("get /v1/workloads/{workload_id}/decisions", "decisions", list[replies.LoggedDecision]),
        ("post /v1/imports", "workloads", list[replies.Taught]),
        ("get /v1/export", None, replies.Export),
        ("get /v1/controls", None, replies.Controls),
        ("post /v1/controls", None, replies.Controls),
        ("get /v1/events", "events", list[replies.Event]),
    ],
)
def test_the_types_agree_with_the_services_schemas(openapi, route, field, annotation):
    method, path = route.split()
    schema = openapi["paths"][path][method]["responses"]["200"]["content"]["application/json"]["schema"]
    if field:
        schema = resolved(schema, openapi)["properties"][field]
    assert_agree(annotation, schema, openapi)
