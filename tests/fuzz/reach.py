"""Measures what the programs reach. Nothing is listed by hand: the sites are found in the source, as it is imported.

A simplification's site is each thing that one of its functions can return, other than "no rewrite". A rewrite's
is each op that it replaces. A pass is a public
function that takes the programs or an fx graph, and changes them or returns a new graph. A site counts only in a
program that matched eager mode, and a pass only if what it changed was run, not merely priced by the search.
"""

import ast
import functools
import gc
import importlib
import pkgutil
import sys
import weakref
from importlib.machinery import SourceFileLoader
from unittest import mock

SIMPLIFICATIONS = ("autopar.capture.simplify", "autopar.capture.decompositions.strides", "autopar.capture.builder")
PASSES, REWRITES = "autopar.passes", "autopar.rewrites"

SITES, REACHED = set(), set()
_returned, _changed = set(), []  # in the present program


def instrument():
    """Imports autopar with probes in it."""
    assert "autopar" not in sys.modules, "autopar was imported too early to be measured"
    plain = SourceFileLoader.get_code

    def get_code(loader, name):
        if name not in SIMPLIFICATIONS and not name.startswith((f"{PASSES}.", f"{REWRITES}.")):
            return plain(loader, name)
        tree = ast.parse(loader.get_source(name))
        probe = _probe_returns if name in SIMPLIFICATIONS else _probe_passes if PASSES in name else _probe_rewrites
        probe(tree, name)
        vars(sys.modules[name]).update(_note_return=_returned.add, _watch_pass=_watch_pass)
        return compile(ast.fix_missing_locations(tree), loader.path, "exec")

    with mock.patch.object(SourceFileLoader, "get_code", get_code):
        passes = pkgutil.walk_packages(importlib.import_module(PASSES).__path__, f"{PASSES}.")
        for name in (*SIMPLIFICATIONS, REWRITES, *(module.name for module in passes)):
            importlib.import_module(name)
    confirm()  # what ran on import


def forget():
    _returned.clear()
    _changed.clear()


def confirm():
    """Counts what the present program reached. Its compiled model must be alive, and keeps the programs that ran."""
    if _changed:
        gc.collect()
    REACHED.update(_returned, (site for site, programs in _changed if programs() is not None))


def _probe_returns(tree, module):
    def probed(node):
        if isinstance(node, ast.IfExp):
            node.body, node.orelse = probed(node.body), probed(node.orelse)
            return node
        if (text := ast.unparse(node)) in ("None", "False", "NotImplemented"):
            return node
        SITES.add(site := f"{module}:{node.lineno} returns {text[:60]}")
        # Inline, because capture would take a function of this file for the model's, and guard what it reads.
        probe = ast.parse(
            f"(_result := 0) if _result is None or _result is False or _note_return({site!r}) else _result"
        )
        probe = probe.body[0].value
        probe.test.values[0].left, probe.body = ast.NamedExpr(probe.body.target, node), probe.orelse
        for part in ast.walk(probe):
            ast.copy_location(part, node)
        return probe

    for node in [node for node in ast.walk(tree) if isinstance(node, ast.Return) and node.value]:
        node.value = probed(node.value)


def _probe_rewrites(tree, module):
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and ast.unparse(node).startswith("editor.replace("):
            SITES.add(site := f"{module}:{node.lineno} replaces an op")
            node.value = ast.Tuple([node.value, ast.parse(f"_note_return({site!r})").body[0].value], ast.Load())
            for part in ast.walk(node.value):
                ast.copy_location(part, node)


def _probe_passes(tree, module):
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_") and node.args.args:
            takes, gives = ast.unparse(node.args.args[0].annotation), ast.unparse(node.returns)
            if takes in ("Lowered", "fx.Graph") and gives in ("None", takes):
                node.decorator_list.append(ast.copy_location(ast.Name("_watch_pass", ast.Load()), node))


def _watch_pass(function):
    SITES.add(site := f"{function.__module__}.{function.__name__} changes something")

    @functools.wraps(function)
    def watched(subject, *args, **kwargs):
        if site in REACHED:
            return function(subject, *args, **kwargs)
        before = _spelled(subject)
        result = function(subject, *args, **kwargs)
        if _spelled(result or subject) != before:
            # Only programs that are about to run become fx graphs.
            _returned.add(site) if hasattr(subject, "nodes") else _changed.append((site, weakref.ref(subject)))
        return result

    return watched


def _spelled(subject):
    if hasattr(subject, "nodes"):
        return [(node.op, node.target, len(node.args), len(node.kwargs)) for node in subject.nodes]
    instructions = [(type(each), each.place, list(map(id, each.operands))) for each in subject.instructions]
    return instructions, repr(subject.context.state.placements), repr((subject.buckets, subject.groups))
