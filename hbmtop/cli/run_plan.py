"""Plan a run for the servers it will load: its own vLLM, the mock's, or those that are already up."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from hbmtop.base.errors import HbmtopError, UsageError
from hbmtop.base.units import count
from hbmtop.cli.run_request import Request
from hbmtop.cli.sources import refuse_wrong_flags
from hbmtop.collectors.endpoint import Endpoint
from hbmtop.collectors.nvml import read_gpus
from hbmtop.monitor.monitor import Monitor
from hbmtop.monitor.resolve import resolve_accelerator, resolve_model
from hbmtop.monitor.sources import Sources
from hbmtop.monitor.target import Target
from hbmtop.predictor.accelerators import ACCELERATORS, Accelerator, match_nvml_name
from hbmtop.predictor.memory import memory_plan
from hbmtop.predictor.setup import setup_from_dict
from hbmtop.workloads import servers
from hbmtop.workloads.command import DOCKER_PORT, Command, command_for
from hbmtop.workloads.gpus import FreeGpus, free_gpus
from hbmtop.workloads.grid import Grid
from hbmtop.workloads.launcher import find_vllm, free_port
from hbmtop.workloads.leftovers import name_gpus
from hbmtop.workloads.plan import Box, Stage, plan_launches, plan_running, what_would_fit, with_defaults
from hbmtop.workloads.weights import Weights, choose_weights, dummy_weights, locate, write_dummy_config

if TYPE_CHECKING:
    from hbmtop.mock.box import MockBox

DEFAULT_MODEL, _DEFAULT_ACCELERATOR = "llama-2-70b", "h100-sxm"
_FIRST_LOOK_S = 5.0
_UNKNOWN_SETUP = "with no expected value: --model, --precision, --accelerator and --tp describe it"


@dataclass(frozen=True, slots=True)
class Plan:
    grid: Grid  # with the defaults that were chosen
    stages: Sequence[Stage]
    gpus: tuple[int, ...]  # all that the run loads
    open_servers: Callable[[Monitor], servers.Servers]
    # The settings that were chosen, for the stages that are left to run. It refuses weights that cannot be had.
    settle: Callable[[Sequence[Stage]], list[str]]


def _hardware(request: Request, sources: Sources) -> tuple[Accelerator, FreeGpus, list[str]]:
    given = resolve_accelerator(request.accelerator) if request.accelerator else None
    wanted = request.gpus[0] if request.gpus else None
    try:
        readings = read_gpus(sources.nvml)
    except HbmtopError as error:
        if given is None and not request.dry_run:
            raise HbmtopError(
                f"There is no GPU to start vLLM on. {error.message}",
                f"{error.hint}\nOr try --mock, load a running server with --url, "
                "or describe another device with --accelerator FILE.",
            ) from None
        if given:
            return given, FreeGpus(wanted or ()), ["NVML reads no GPU here, so there are no GPU or energy figures."]
        assumed = FreeGpus(wanted or tuple(range(8)))
        return ACCELERATORS[_DEFAULT_ACCELERATOR], assumed, ["NVML reads no GPU here, so eight H100s are assumed."]
    free = free_gpus(readings, wanted, None if request.mock else os.environ.get("CUDA_VISIBLE_DEVICES"))
    found = match_nvml_name(free.name or "")
    if request.mock and given and found and given.key != found.key:
        raise UsageError(f"The mock box has H100s, not {given.name}.", "Ask `hbmtop predict` about other accelerators.")
    if not (accelerator := given or found):
        raise HbmtopError(
            f"There is no preset for {free.name or 'these GPUs'}.",
            "Pass --accelerator with the nearest preset, or with a file from `hbmtop calibrate`.",
        )
    return accelerator, free, [f"Passed over: {reason}" for reason in free.passed_over]


def _refuse_if_nothing_fits(request: Request, stages: Sequence[Stage], box: Box | None) -> None:
    steps = [step for stage in stages for step in stage.steps]
    misfit = steps[0].misfit
    if misfit and all(step.misfit for step in steps) and not (request.dry_run and len(steps) > 1):
        case, name = steps[0].case, f"{box.model.name} in {steps[0].case.precision}" if box else "The load"
        where = f" on {case.tp} x {box.accelerator.name}" if box else ""
        raise HbmtopError(
            f"{'No point of the sweep fits. ' * (len(steps) > 1)}{name} does not fit{where}. {misfit.message}",
            what_would_fit(box, steps[0]) if box else misfit.hint,
        )


def plan_own_servers(request: Request, sources: Sources, mock: "MockBox | None") -> Plan:
    extras, typed = request.extras, request.model or DEFAULT_MODEL
    model = resolve_model(typed, download=True, overrides=extras.overrides)
    accelerator, free, notes = _hardware(request, sources)
    if mock and extras.engines > 1:
        raise UsageError("The mock runs one engine.", "Leave out --data-parallel-size.")
    box = Box(model, accelerator, free.indices, extras.engines, extras.settings)
    grid = with_defaults(request.grid, box, gpus_named=bool(request.gpus))
    stages = plan_launches(grid, box)
    _refuse_if_nothing_fits(request, stages, box)
    gpus = max((stage.gpus for stage in stages), key=len)
    notes.insert(0, f"Accelerator: {accelerator.name}" + (f", {name_gpus(list(gpus))}" if gpus else ""))
    if mock:
        return Plan(grid, stages, gpus, lambda monitor: _MockServers(mock, monitor), lambda _: notes)
    launches = _Launches(request, typed)
    return Plan(
        grid,
        stages,
        gpus,
        lambda monitor: servers.LaunchedServers(monitor, launches.command, launches.port),
        lambda left: [*notes, *launches.settle(left)],
    )


class _Launches:
    """The weights and the command of each stage."""

    def __init__(self, request: Request, typed_model: str) -> None:
        self._request, self._typed_model = request, typed_model
        self.port = request.extras.port

    def _weights(self, stage: Stage) -> Weights:
        request, setup = self._request, stage.setup
        assert setup
        request.extras.check_precision(setup.precision)
        if not request.dummy_weights:
            return choose_weights(setup.model, self._typed_model, setup.precision, request.checkpoints)
        weights = dummy_weights(setup.model, setup.precision)
        if "--hf-overrides" in weights.flags and "hf-overrides" in request.extras.flags:
            raise UsageError("Quantized dummy weights use --hf-overrides.", "Put yours in a config.json for --model.")
        write_dummy_config(weights)
        return weights

    def command(self, stage: Stage) -> Command:
        request = self._request
        program = request.vllm or "vllm" if request.dry_run else find_vllm(request.vllm)
        return command_for(stage, self._weights(stage), request.extras, program)

    def settle(self, stages: Sequence[Stage]) -> list[str]:
        request, lines = self._request, []
        commands = [(stage.setup, self.command(stage)) for stage in stages if stage.setup]
        for setup, command in {setup.precision: (setup, command) for setup, command in commands}.values():
            size_bytes = memory_plan(
                replace(setup, tp=1, precision=command.weights.stored or setup.precision)
            ).weights_bytes
            where = command.weights.name
            if not request.extras.fetches_weights_elsewhere:
                where = locate(command.weights, size_bytes, ask_hub=not request.dry_run)
            lines.append(f"Weights in {setup.precision}: {where}")
        port = free_port(self.port)
        lines += ["Command:" if len(commands) == 1 else f"{count(len(commands), 'start')} of vLLM:"]
        lines += [f"  {command.shell_line(port)}" for _, command in commands]
        if request.dry_run and commands:
            port = Endpoint.parse(request.urls[0]).port if request.urls else DOCKER_PORT
            lines += [f"Or start it in a container, and load it with --url 127.0.0.1:{port}:"]
            lines += [f"  {command.docker_line(port)}" for _, command in commands]
        return lines


class _MockServers:
    count, files_a_request, usual_start_s = 1, 2, 0.0  # both ends of each connection are in this process

    def __init__(self, box: "MockBox", monitor: Monitor) -> None:
        self._box, self._monitor = box, monitor
        self._url: str | None = None

    def start(self, stage: Stage, tell: Callable[[str], None], cancelled: threading.Event) -> Sequence[servers.Served]:
        assert stage.setup
        self._monitor.set_targets([])
        self.close()
        self._url = self._box.serve(stage.setup, stage.gpus)
        target = servers.target_for(stage, self._url)
        self._monitor.set_targets([target])
        return [servers.connect(target, stage.gpus, stage.setup.model.vocab_size)]

    def failure(self) -> None:
        return None

    def close(self) -> None:
        if self._url:
            self._box.stop(self._url)
        self._url = None


def _targets(request: Request) -> list[Target]:
    """With --url, the flags of a layout describe the servers."""
    model = resolve_model(request.model, download=True) if request.model else None
    accelerator = resolve_accelerator(request.accelerator) if request.accelerator else None
    precision, tp = request.grid["precision"][0], request.grid["tp"][0]
    settings = {axis: value for axis in ("kv_dtype", "cpu_offload_gb") if (value := request.grid[axis][0])}
    gpus: Sequence[tuple[int, ...] | None] = request.gpus or [None] * len(request.urls)
    return [
        Target(url, model, precision, accelerator, tp, each, settings=settings)
        for url, each in zip(request.urls, gpus, strict=True)
    ]


def plan_running_servers(request: Request, sources: Sources) -> Plan:
    served = [servers.connect(target, (), None) for target in _targets(request)]
    if not (request.force or request.dry_run):
        servers.refuse_if_busy(served)
    monitor = Monitor([one.target for one in served], sources, discover=False, gpm=False)
    try:
        frame = monitor.tick(_FIRST_LOOK_S)
    finally:
        monitor.close()
    refuse_wrong_flags(frame)
    stored = [(frame.meta.setups or {}).get(one.url) for one in served]
    setups = [setup_from_dict(values) if values else None for values in stored]
    lines = []
    for at, (server, setup) in enumerate(zip(frame.servers, setups, strict=True)):
        model = setup.model if setup else served[at].target.model
        destination = replace(served[at].destination, vocab_size=model.vocab_size if model else None)
        served[at] = replace(served[at], gpus=server.gpus, destination=destination)
        known = f"{setup.precision}, TP {setup.tp} on {setup.accelerator.name}" if setup else _UNKNOWN_SETUP
        lines.append(f"Server {server.url}: {server.model}, {known}")
        if request.names_clocks and not server.gpus:
            raise UsageError(f"The GPUs of {server.url} are unknown.", "If it runs on this host, pass --gpus 0,1,2,3.")
    longest = min(filter(None, (one.read().max_model_len for one in served)), default=None)
    stages = plan_running(request.grid, setups[0], frame.servers[0].engines or 1, longest)
    _refuse_if_nothing_fits(request, stages, None)
    gpus = tuple(sorted({gpu for one in served for gpu in one.gpus}))

    def open_servers(monitor: Monitor) -> servers.Servers:
        monitor.set_targets([one.target for one in served])
        return servers.RunningServers(served)

    return Plan(request.grid, stages, gpus, open_servers, lambda _: lines)
