"""The CustomResourceDefinition, generated from the types in `spec`."""

import ast
import inspect
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import inspect as types

from warmfleet_operator.spec import GROUP, KIND, PLURAL, VERSION, VLLMFleetSpec, VLLMFleetStatus
from warmfleet_operator.validation import build_spec_rules

type Schema = dict[str, Any]

CRD_NAME = f"{PLURAL}.{GROUP}"

_QUANTITY_SCHEMA: Schema = {
    "x-kubernetes-int-or-string": True,
    "pattern": r"^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|e[0-9]+)?$",
}
_NAME_RULE = {
    "rule": "self.metadata.name.matches('^[a-z0-9-]{1,52}$')",
    "message": "metadata.name is used in labels: it must have at most 52 characters and no dots",
}
_PRINTER_COLUMNS = [
    ("Model", "string", ".spec.model"),
    ("Desired", "integer", ".spec.replicas"),
    ("Serving", "integer", ".status.servingReplicas"),
    ("Updated", "integer", ".status.updatedReplicas"),
    ("Draining", "integer", ".status.drainingReplicas"),
    ("Status", "string", '.status.conditions[?(@.type=="Progressing")].reason'),
    ("Age", "date", ".metadata.creationTimestamp"),
]


def build_crd() -> Schema:
    root = {
        "type": "object",
        "description": "vLLM replicas of one model, resized without losing their caches.",
        "required": ["spec"],
        "x-kubernetes-validations": [_NAME_RULE],
        "properties": {
            "spec": build_schema(VLLMFleetSpec) | {"x-kubernetes-validations": build_spec_rules()},
            "status": build_schema(VLLMFleetStatus),
        },
    }
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, "scale": scale},
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path} for name, kind, path in _PRINTER_COLUMNS
        ],
        "schema": {"openAPIV3Schema": root},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": CRD_NAME},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "shortNames": ["vf"]},
            "versions": [version],
        },
    }


def build_schema(struct: type[msgspec.Struct]) -> Schema:
    """A structural schema, which unlike msgspec's own has no references and no unions."""
    return _convert_type(types.type_info(struct))


def _convert_type(kind: types.Type) -> Schema:
    match kind:
        case types.Metadata():
            return _convert_type(kind.type) | (kind.extra_json_schema or {})
        case types.UnionType(types=(inner, types.NoneType())):
            return _convert_type(inner)
        case types.UnionType(types=(types.IntType(), types.StrType())):
            return dict(_QUANTITY_SCHEMA)
        case types.StructType():
            return _convert_struct(kind)
        case types.DictType(value_type=types.AnyType()):
            return {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        case types.DictType():
            return {"type": "object", "additionalProperties": _convert_type(kind.value_type)}
        case types.ListType():
            return _drop_none(
                type="array", items=_convert_type(kind.item_type), maxItems=kind.max_length
            )
        case types.LiteralType():
            return {"type": "string", "enum": list(kind.values)}
        case types.BoolType():
            return {"type": "boolean"}
        case types.IntType():
            return _drop_none(type="integer", minimum=kind.ge, maximum=kind.le)
        case types.StrType(pattern=pattern, min_length=minimum, max_length=maximum):
            return _drop_none(type="string", pattern=pattern, minLength=minimum, maxLength=maximum)
        case types.DateTimeType():
            return {"type": "string", "format": "date-time"}
    raise TypeError(f"Type {kind} cannot be expressed in a CRD schema")


def _convert_struct(struct: types.StructType) -> Schema:
    descriptions = _get_field_docstrings(struct.cls)
    properties = {
        field.encode_name: _drop_none(
            description=descriptions[field.name],
            default=None if field.default in (msgspec.NODEFAULT, "") else field.default,
            **_convert_type(field.type),
        )
        for field in struct.fields
    }
    required = [field.encode_name for field in struct.fields if field.required]
    return _drop_none(type="object", required=required or None, properties=properties)


def _get_field_docstrings(struct: type) -> dict[str, str]:
    docstrings = {}
    for cls in struct.__mro__[: struct.__mro__.index(msgspec.Struct)]:
        [definition] = ast.parse(inspect.getsource(cls)).body
        for pair in pairwise(ast.iter_child_nodes(definition)):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[name] = " ".join(text.split())
    return docstrings


def _drop_none(**keywords: object) -> Schema:
    return {key: value for key, value in keywords.items() if value is not None}
