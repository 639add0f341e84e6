"""A disk cache of captured graphs.

An entry is found by the request and the weights' shapes. It lists the attributes and globals that its trace read, and
holds a digest of those, of the modules' classes and of the loss function, code included; it is used only if that digest
comes out the same now. A trace that depends on anything that the digest cannot see is not kept.
"""

import contextlib
import functools
import hashlib
import json
import os
import sys
import sysconfig
import tempfile
import types
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autopar.capture.digest import PURE_MODULES, Digest, Unkeyable
from autopar.capture.encoding import Decoder, encode, encode_graph
from autopar.capture.reads import Reads, names_in
from autopar.capture.request import Request
from autopar.capture.state import State
from autopar.capture.tables import MISSING, is_users
from autopar.ir.graph import Graph
from autopar.rules.registry import RULES
from autopar.torch_private import global_module_hooks

SLOWEST_UNCACHED = 0.5  # seconds of tracing
LARGEST = 256 << 20  # bytes in all
# Code that names one of these may depend on something outside the process.
_OUTSIDE_NAMES = (
    "open input load loadtxt fromfile from_file read_text read_bytes argv stdin exec globals get_rank "
    "get_world_size initial_seed getsize"
)
_OUTSIDE = frozenset(_OUTSIDE_NAMES.split())
_OF_OS = frozenset({"environ", "getenv"})


def folder() -> Path | None:
    chosen = os.environ.get("AUTOPAR_CACHE", "")
    if chosen.lower() in ("0", "off", "false", "none"):
        return None
    return Path(os.path.expanduser(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "autopar")))


@functools.cache
def _versions() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    source = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    # Libraries ask what else is installed, and installing anything touches this folder.
    packages = Path(sysconfig.get_path("purelib"))
    installed = packages.stat().st_mtime_ns if packages.exists() else 0
    return f"{source} {torch.__version__} {torch.version.git_version} {sys.version} {packages} {installed}"


def _settings(device: str) -> tuple[Any, ...]:
    backends = torch.backends
    members = [item for owner in (torch, torch.Tensor, nn.functional) for item in vars(owner).items()]
    patches = [(name, x) for name, x in members if type(x) is types.FunctionType and is_users(x.__code__.co_filename)]
    return (
        *(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device), torch.get_default_dtype()),
        *(torch.get_default_device(), torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled()),
        *(
            backends.cuda.flash_sdp_enabled(),
            backends.cuda.mem_efficient_sdp_enabled(),
            backends.cuda.math_sdp_enabled(),
        ),
        *(backends.cudnn.enabled, backends.mkldnn.enabled, backends.mha.get_fastpath_enabled()),
        torch.cuda.get_device_name() if device == "cuda" else torch.cuda.is_available(),
        tuple(sorted(name for name in map(str, RULES) if not name.startswith("aten."))),
        *patches,
    )


class Entry:
    """The place in the cache for one request."""

    def __init__(self, model: nn.Module, request: Request) -> None:
        self.model, self.request, self.path = model, request, None
        home = folder()
        # A torch function mode of the caller's would see, and may change, every op.
        if home and not request.symbolic and not torch.overrides.has_torch_function((torch.empty(0),)):
            tensors = [*model.named_parameters(), *model.named_buffers(), *request.inputs.items()]
            shapes = [(name, tuple(x.shape), x.dtype, x.requires_grad) for name, x in tensors]
            mode = request.loss, request.output, request.differentiate, request.grad_enabled, request.param_dtype
            self.key = repr((shapes, mode, request.positional, request.device, model.training, type(model)))
            self.path = home / "graphs" / f"{hashlib.sha256(self.key.encode()).hexdigest()[:40]}.json"

    def _digest(self, head: dict[str, Any]) -> str:
        values = [vars(sys.modules[module]).get(name, MISSING) for module, name in head["variables"]]
        digest = Digest(dict(zip(map(id, self.model.modules()), head["attributes"], strict=True)))
        digest.add(self.key, _versions(), _settings(self.request.device.type), self.model)
        hooks = tuple(tuple(table.values()) for table in global_module_hooks())
        digest.add(tuple(self.request.metrics), hooks, *self.request.held)
        return digest.add(*values, *map(os.environ.get, head["environment"])).hexdigest()

    def load(self) -> tuple[Graph, Any, Reads] | None:
        """The graph, what was stored beside it, and what its trace read."""
        if self.path is None or not os.path.exists(self.path):
            return None
        try:
            checksum, header, body = self.path.read_bytes().split(b"\n")
            if hashlib.sha256(header + body).hexdigest() != json.loads(checksum):
                return None
            head = json.loads(header)
            if head["digest"] != self._digest(head):
                return None
            data = json.loads(body)
            decoder = Decoder(data)
            found = decoder.graph, decoder.decode(data["described"]), self._reads(head)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError, Unkeyable):
            return None
        with contextlib.suppress(OSError):
            self.path.touch()
        return found

    def _reads(self, head: dict[str, Any]) -> Reads:
        reads = State(self.model, self.request.held).reads
        for module, names in zip(self.model.modules(), head["attributes"], strict=True):
            for name in names:
                reads.add(vars(module), name)
        for home, name in head["variables"]:
            reads.add_global(vars(sys.modules[home]), name)
        reads.mentioned.update(head["mentioned"])
        done = set(map(id, self.model.modules()))
        while others := reads.modules.keys() - done:  # Modules that are no part of the model are watched whole.
            done |= others
            for table in map(reads.modules.__getitem__, others):
                for name in list(table):
                    reads.add(table, name)
        return reads

    def store(self, graph: Graph, described: Any, reads: Reads) -> None:
        """Does nothing if the trace cannot be keyed or the folder cannot be written: a cache only saves time."""
        if self.path is None:
            return
        with contextlib.suppress(OSError, Unkeyable):
            self.write(self.path, graph, described, reads)

    def write(self, path: Path, graph: Graph, described: Any, reads: Reads) -> None:
        if not reads.complete:
            raise Unkeyable("code that ran under a debugger")
        head: dict[str, Any] = {
            "variables": _variables(reads),
            "environment": sorted(reads.environment),
            "mentioned": sorted(reads.mentioned),
            "attributes": [sorted(reads.entries[id(vars(module))][1]) for module in self.model.modules()],
        }
        head["digest"] = self._digest(head)
        data = encode_graph(graph) | {"described": encode(described)}
        header, body = (json.dumps(part, separators=(",", ":")).encode() for part in (head, data))
        checksum = json.dumps(hashlib.sha256(header + body).hexdigest()).encode()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix="partial-", suffix=".json", delete=False) as file:
            file.write(b"\n".join([checksum, header, body]))
        os.replace(file.name, path)
        files = sorted(((each.stat(), each) for each in path.parent.glob("*.json")), key=lambda x: -x[0].st_mtime)
        total = 0
        for status, each in files:
            if (total := total + status.st_size) > LARGEST:
                each.unlink(missing_ok=True)


def _variables(reads: Reads) -> list[list[str]]:
    """The globals that were read, by module and name."""
    for code in reads.code:
        names = names_in(code)
        if outside := _OUTSIDE & names.loaded.keys() or [name for name in names.imports if _is_impure(name, names)]:
            raise Unkeyable(f"{outside} in {code}")
    found = []
    for key, namespace in reads.namespaces.items():
        home, read = namespace.get("__name__", ""), sorted(reads.entries[key][1])
        if getattr(sys.modules.get(home), "__dict__", None) is namespace:
            found += [[home, name] for name in read]
        elif any(name in namespace for name in read) and not home.startswith("namedtuple_"):
            raise Unkeyable(f"the globals of {home!r}, which cannot be found again")
    for code, namespace in reads.globals_of.items():
        for value in map(namespace.get, names_in(code).variables):
            home = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
            if isinstance(home, str) and _is_impure(home, names_in(code)):
                raise Unkeyable(f"{home} in {code}")
    return sorted(found)


def _is_impure(module: str, names: Any) -> bool:
    """Whether a standard module may bring in the clock, a file or the like."""
    package = module.partition(".")[0].lstrip("_")
    if package == "os":
        return not (names.loaded.keys() & vars(os).keys()) - {"get"} <= _OF_OS
    return package in sys.stdlib_module_names and package not in PURE_MODULES
