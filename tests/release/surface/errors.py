"""Every error code that the source spells out, and the HTTP status that the gateway gives it."""

import ast
from collections import defaultdict

from reach_mq import ReachError
from reach_mq.server.errors import STATUSES, status_of
from tests.support.processes import ROOT


def facts():
    for code in sorted({*codes(), *STATUSES}):
        yield f"error code: {code}"
    for code in STATUSES:
        yield f"error code: {code} has the status {status_of(ReachError(code, ''))}"


def codes():
    """The texts that are given to any parameter, field or variable named `code`."""
    trees = [ast.parse(path.read_text("utf-8")) for path in ROOT.glob("reach_mq/**/*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    places = _places_of_code(nodes)
    values = []
    for node in nodes:
        match node:
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                values += [node.args[place] for place in places[name] if place < len(node.args)]
            case ast.keyword(arg="code") | ast.Assign(targets=[ast.Name(id="code")]):
                values.append(node.value)
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=parts)):
                values += [
                    part for name, part in zip(names, parts, strict=False) if ast.unparse(name) == "code"
                ]
            case ast.arguments(args=[*_, ast.arg(arg="code")], defaults=[*_, default]):
                values.append(default)
    return {text for value in values for text in _texts(value)}


def _places_of_code(nodes):
    """For each function's or class's name, the positions at which it takes a code."""
    places = defaultdict(set)
    for node in nodes:
        if isinstance(node, ast.ClassDef):
            named = [(node.name, each) for each in node.body if getattr(each, "name", "") == "__init__"]
        else:
            named = [(node.name, node)] if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else []
        for name, function in named:
            parameters = [each.arg for each in function.args.args if each.arg not in ("self", "cls")]
            if "code" in parameters:
                places[name].add(parameters.index("code"))
    return places


def _texts(value):
    if isinstance(value, ast.IfExp):
        return [*_texts(value.body), *_texts(value.orelse)]
    if isinstance(value, ast.BoolOp):
        return [text for each in value.values for text in _texts(each)]
    if isinstance(value, ast.Subscript):
        return _texts(value.value)
    if isinstance(value, ast.Call) and ast.unparse(value.func) == "str":
        return _texts(value.args[0])
    if isinstance(value, ast.JoinedStr):  # a family of codes, as in `http_404`
        return [f"{prefix}*" for prefix in _texts(value.values[0])]
    is_code = isinstance(value, ast.Constant) and isinstance(value.value, str) and value.value.isidentifier()
    return [value.value] if is_code else []
